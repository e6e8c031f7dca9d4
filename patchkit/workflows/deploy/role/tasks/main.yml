# Written by `patchkit bundle`, which replaces this file. Set the variables in the inventory.
- name: Deploy the patched SGLang
  vars:
    _patchkit_names: "{{ query('ansible.builtin.varnames', '(?i)^patchkit(?!_result$)([^a-z0-9]|$)') }}"
  patchkit_deploy:
    bundle: "{{ lookup('ansible.builtin.file', 'bundle.pyz.b64') }}"
    settings: "{{ dict(_patchkit_names | zip(query('ansible.builtin.vars', *_patchkit_names))) | to_json | b64encode }}"
    name: "{{ inventory_hostname }}"
    by: "ansible ({{ lookup('ansible.builtin.pipe', 'echo $(id -un)@$(uname -n)') }})"
    # Ansible's ids start alike throughout one run, and end in a counter.
    push: "{{ role_uuid.rpartition('-')[0] | hash('sha256') }}"
    python: "{{ patchkit_python }}"
  register: patchkit_result
