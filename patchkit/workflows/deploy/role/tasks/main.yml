# Written by `patchkit bundle`, which replaces this file. Set the variables in the inventory.
- name: Deploy the patched SGLang
  patchkit_deploy:
    bundle: "{{ lookup('ansible.builtin.file', 'bundle.pyz.b64') }}"
    name: "{{ inventory_hostname }}"
    by: "ansible ({{ lookup('ansible.builtin.pipe', 'echo $(id -un)@$(uname -n)') }})"
    variables: "{{ query('ansible.builtin.varnames', '(?i)^patchkit([^a-z0-9]|$)') }}"
    python: "{{ patchkit_python }}"
    service: "{{ patchkit_service | default(omit) }}"
    restart: "{{ patchkit_restart | default(omit) }}"
    health: "{{ patchkit_health | default(omit) }}"
    health_timeout: "{{ patchkit_health_timeout | default(omit) }}"
    stay_up: "{{ patchkit_stay_up | default(omit) }}"
    flags: "{{ patchkit_flags | default(omit) }}"
    live_check: "{{ patchkit_live_check | default(omit) }}"
    protect: "{{ patchkit_protect | default(omit) }}"
    env: "{{ patchkit_env | default(omit) }}"
    always_restart: "{{ patchkit_always_restart | default(omit) }}"
    log: "{{ patchkit_log | default(omit) }}"
    require_gpu_receipt: "{{ patchkit_require_gpu_receipt | default(omit) }}"
    force: "{{ patchkit_force | default(omit) }}"
  register: patchkit_result
