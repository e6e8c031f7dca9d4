"""An Ansible module: run a patchkit bundle with the Python that serves SGLang."""

from __future__ import annotations

import base64
import json
import os

from ansible.module_utils.basic import AnsibleModule

ARGUMENTS = {
    # no_log keeps the patched sources out of the host's syslog.
    "bundle": {"required": True, "no_log": True},
    "name": {"required": True},
    "by": {"required": True},
    "python": {"type": "path", "required": True},
    "service": {},
    "restart": {"type": "list", "elements": "str"},
    "health": {},
    "health_timeout": {"type": "int", "default": 900},
    "log": {"type": "path"},
    "require_gpu_receipt": {"type": "bool", "default": False},
    "force": {"type": "bool", "default": False},
}


def main() -> None:
    module = AnsibleModule(
        ARGUMENTS, supports_check_mode=True, mutually_exclusive=[("service", "restart")]
    )
    given = module.params
    service = None
    if given["service"] or given["restart"]:
        service = {key: given[key] for key in ("restart", "health", "log")}
        service.update(unit=given["service"], timeout=given["health_timeout"])
    elif given["health"]:
        module.fail_json(msg="patchkit_health needs patchkit_service or patchkit_restart")
    if given["health"] and not given["health"].startswith(("http://", "https://")):
        module.fail_json(msg="patchkit_health must be a URL: start it with http://")
    request = {key: given[key] for key in ("name", "by", "force", "require_gpu_receipt")}
    request.update(service=service, dry_run=module.check_mode)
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
