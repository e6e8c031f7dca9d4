"""An Ansible module: run a patchkit bundle with the Python that serves SGLang."""

from __future__ import annotations

import base64
import json
import os
from typing import Any

from ansible.module_utils.basic import AnsibleModule

ARGUMENTS: dict[str, dict[str, Any]] = {
    # no_log keeps the patched sources out of the host's syslog.
    "bundle": {"required": True, "no_log": True},
    "name": {"required": True},
    "by": {"required": True},
    "variables": {"type": "list", "elements": "str", "default": []},
    "python": {"type": "path", "required": True},
    "service": {},
    "restart": {"type": "list", "elements": "str"},
    "health": {},
    "health_timeout": {"type": "int", "default": 900},
    "stay_up": {"type": "int", "default": 5},
    "flags": {"type": "list", "elements": "str", "default": []},
    "live_check": {"type": "bool", "default": False},
    "protect": {"type": "bool", "default": False},
    "env": {"type": "dict", "default": {}},
    "always_restart": {"type": "bool", "default": False},
    "log": {"type": "path"},
    "require_gpu_receipt": {"type": "bool", "default": False},
    "force": {"type": "bool", "default": False},
}
# `patchkit` itself reads these from an inventory, and the role registers `patchkit_result`.
NOT_FOR_THE_ROLE = ("ssh", "ssh_options", "exec", "sudo", "sudo_user", "timeout", "result")
NEED_A_SERVICE = ("health", "flags", "live_check", "always_restart")


def check_variables(module: AnsibleModule) -> None:
    """A misspelt name or an empty value must not switch a guard off."""
    keys = {*ARGUMENTS, *NOT_FOR_THE_ROLE} - {"bundle", "name", "by", "variables"}
    known = sorted(f"patchkit_{key}" for key in keys)
    for name in module.params["variables"]:
        if name not in known:
            module.fail_json(msg=f"{name} is not a known variable; they are {', '.join(known)}")
    for key, spec in ARGUMENTS.items():
        if spec.get("type") == "bool" and module.params[key] is None:  # Before Ansible 2.15.
            module.fail_json(msg=f"patchkit_{key} must be true or false")


def request_of(module: AnsibleModule) -> dict[str, Any]:
    """The host's name, and the fields of the bundle's DeployRequest."""
    check_variables(module)
    given = module.params
    services = []
    if given["service"] or given["restart"]:
        service = {key: given[key] for key in ("health", "log", "flags", "live_check", "stay_up")}
        service.update(
            unit=given["service"], restart=given["restart"] or [], timeout=given["health_timeout"]
        )
        services.append(service)
    elif needy := [key for key in NEED_A_SERVICE if given[key]]:
        module.fail_json(msg=f"patchkit_{needy[0]} needs patchkit_service or patchkit_restart")
    if given["health"] and not given["health"].startswith(("http://", "https://")):
        module.fail_json(msg="patchkit_health must be a URL: start it with http://")
    return {
        **{key: given[key] for key in ("name", "by", "force", "require_gpu_receipt", "protect")},
        "services": services,
        "restart": given["always_restart"] or None,
        "dry_run": module.check_mode,
        "env": [[name, str(value)] for name, value in given["env"].items()],
    }


def main() -> None:
    module = AnsibleModule(
        ARGUMENTS, supports_check_mode=True, mutually_exclusive=[("service", "restart")]
    )
    given, request = module.params, request_of(module)
    python = given["python"]
    if os.path.isdir(python):
        python = os.path.join(python, "bin", "python")
    bundle = os.path.join(module.tmpdir, "bundle.pyz")
    with open(bundle, "wb") as stream:
        stream.write(base64.b64decode(given["bundle"]))
    status, output, errors = module.run_command(
        [python, "-B", bundle], data=json.dumps(request), expand_user_and_vars=False
    )
    if status:
        module.fail_json(msg=f"{python} could not run the bundle: {errors[-2000:]}")
    result = json.loads(output.splitlines()[-1])
    for warning in result.pop("warnings"):
        module.warn(warning)
    if result["outcome"] == "failed":
        module.fail_json(msg=result["error"], hint=result["hint"])
    module.exit_json(changed=result["outcome"] != "unchanged", **result)


if __name__ == "__main__":
    main()
