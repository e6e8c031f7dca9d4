"""The toys' tokens and chat template.

Every ASCII text can be written in these tokens, so a toy can be chatted with and can follow a
grammar. No token is part of a character, so each one that a toy emits is visible in a stream.
"""

from __future__ import annotations

import string

VOCAB = 320
END, START = "<|im_end|>", "<|im_start|>"
VISION = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SPECIAL = [END, START, *VISION, "<|MASK|>"]
END_ID = VOCAB - len(SPECIAL)

CHARACTERS = [*string.ascii_letters, *string.digits, *string.punctuation, " ", "\n"]
_SYLLABLES = [(first, vowel) for first in "bcdfghjklmnprstvwyz" for vowel in "aeiou"]
_MERGES = [
    *_SYLLABLES,
    *((" ", first + vowel) for first, vowel in _SYLLABLES),
    *(tuple(pair) for pair in ('{"', '":', '",', '"}', "[]", "{}")),  # Tokens that span JSON's.
    *((vowel, last) for vowel in "aeiou" for last in "nrstl"),
]
MERGES = [(left, right) for left, right in _MERGES[: END_ID - len(CHARACTERS)]]
PIECES = [*CHARACTERS, *(left + right for left, right in MERGES), *SPECIAL]  # By token id.

CHAT_TEMPLATE = """\
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- elif message.content %}
        {%- for part in message.content %}
            {%- if part.type == 'text' %}
                {{- part.text }}
            {%- else %}
                {{- '<|vision_start|><|image_pad|><|vision_end|>' }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}"""
