"""Chat templates that behave as those of the real families do, and the idioms of Jinja that templates use."""

CHATML = """\
{% for turn in messages %}
  {% if loop.first and turn.role != 'system' %}
<|im_start|>system
Be kind.<|im_end|>
  {% endif %}
<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

# Like Qwen3's: it thinks unless told not to, and shows a reply's thought only after the user's last message.
THINKING = r"""
{%- set state = namespace(last_question=-1) %}
{%- for turn in messages[::-1] %}
  {%- if state.last_question < 0 and turn.role == 'user' and not turn.content.startswith('<tool_response>') %}
    {%- set state.last_question = (messages | length - 1) - loop.index0 %}
  {%- endif %}
{%- endfor %}
{%- for turn in messages %}
  {%- set said = turn.content if turn.content is string else '' %}
  {%- set thought = turn.reasoning_content if turn.reasoning_content is string else '' %}
  {%- if turn.role == 'assistant' and '</think>' in said %}
    {%- set thought = said.split('</think>')[0].rstrip('\n').split('<think>')[-1].lstrip('\n') %}
    {%- set said = said.split('</think>')[-1].lstrip('\n') %}
  {%- endif %}
  {%- if turn.role == 'assistant' and loop.index0 > state.last_question >= 0 and (loop.last or thought) %}
    {%- set said = '<think>\n' + thought.strip('\n') + '\n</think>\n\n' + said %}
  {%- endif %}
  {{- '<|im_start|>' + turn.role + '\n' + said + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is defined and enable_thinking is false %}
    {{- '<think>\n\n</think>\n\n' }}
  {%- endif %}
{%- endif %}
"""

# Like Mistral Nemo's: turns must alternate, and the system message rides in the last one if that is the user's.
LAST_INSTRUCTION = r"""
{%- set has_persona = messages[0]['role'] == 'system' %}
{{- bos_token }}
{%- for turn in messages[1 if has_persona else 0:] %}
  {%- if turn['role'] != ['user', 'assistant'][loop.index0 % 2] %}
    {{- raise_exception('The user and the assistant must take turns.') }}
  {%- elif turn['role'] == 'assistant' %}
    {{- turn['content'] + eos_token }}
  {%- elif loop.last and has_persona %}
    {{- '[INST]' + messages[0]['content'] + '\n\n' + turn['content'] + '[/INST]' }}
  {%- else %}
    {{- '[INST]' + turn['content'] + '[/INST]' }}
  {%- endif %}
{%- endfor %}
"""

# Like Gemma 2's: no system message, turns that alternate, and an end of turn that is not the EOS.
NO_SYSTEM = r"""
{{- bos_token }}
{%- if messages[0].role == 'system' %}{{ raise_exception('There is no system role.') }}{% endif %}
{%- for turn in messages %}
  {%- if (turn.role == 'user') != loop.index is odd %}{{ raise_exception('Speakers must take turns.') }}{% endif %}
  {{- '<start_of_turn>' + turn.role | replace('assistant', 'model') + '\n' + turn.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}
"""

# Like Llama 3.1's: a dated system message always, and a prompt for tools whenever `tools` is not none.
HEADERS = r"""
{%- macro block(role, text) %}{{ '<|start_header_id|>%s<|end_header_id|>\n\n%s<|eot_id|>' % (role, text) }}{% endmacro %}
{%- if not date_string is defined %}{% set date_string = '9 May' %}{% endif %}
{%- if not tools is defined %}{% set tools = none %}{% endif %}
{%- set persona = '' %}
{%- if messages[0].role == 'system' %}
  {%- set persona = messages[0].content | trim %}
  {%- set messages = messages[1:] %}
{%- endif %}
{{- bos_token }}
{{- block('system', ('Tools: ' + tools | tojson(indent=4) if tools is not none else '') + date_string + '\n' + persona) }}
{%- for turn in messages %}{{ block(turn.role, turn.content | trim) }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}
"""  # noqa: E501

# Like Qwen3.5's: a macro reads text or parts, a system message must come first, and the user must have spoken.
NEEDS_A_QUESTION = r"""
{%- set pictures = namespace(count=0) %}
{%- macro text_of(content, counts, is_persona=false) %}
  {%- if content is string %}
    {{- content }}
  {%- elif content is iterable and content is not mapping %}
    {%- for part in content %}
      {%- if 'text' in part %}{{ part.text }}{% elif counts %}{% set pictures.count = pictures.count + 1 %}{% endif %}
    {%- endfor %}
  {%- elif content is not none and content is not undefined %}
    {{- raise_exception('The content is of an unknown kind.') }}
  {%- endif %}
{%- endmacro %}
{%- if tools and tools is iterable and tools is not mapping %}{{ tools | tojson }}{% endif %}
{%- set search = namespace(is_on=true, question=messages | length - 1) %}
{%- for turn in messages[::-1] %}
  {%- if search.is_on and turn.role == 'user' and not (text_of(turn.content, false) | trim).endswith('</result>') %}
    {%- set search.is_on = false %}
    {%- set search.question = (messages | length - 1) - loop.index0 %}
  {%- endif %}
{%- endfor %}
{%- if search.is_on %}{{ raise_exception('The user has asked nothing.') }}{% endif %}
{%- for turn in messages %}
  {%- set said = text_of(turn.content, true, turn.role == 'system') | trim %}
  {%- if turn.role == 'system' and not loop.first %}{{ raise_exception('The persona comes first.') }}{% endif %}
  {%- if turn.role == 'assistant' %}
    {%- set said = said.split('</think>')[-1].lstrip('\n') %}
    {%- if loop.index0 > search.question %}{% set said = '<think>\n\n</think>\n\n' + said %}{% endif %}
  {%- endif %}
  {{- '<|im_start|>' + turn.role + '\n' + said + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n<think>\n' + ('' if enable_thinking is true else '\n</think>\n\n') }}
{%- endif %}
"""

# Like Gemma 3's: the persona opens the first turn, and content is text or parts.
PERSONA_AS_PREFIX = r"""{{ bos_token }}
{%- set has_persona = messages[0]['role'] == 'system' -%}
{%- if not has_persona -%}
  {%- set prefix = "" -%}
{%- elif messages[0]['content'] is string -%}
  {%- set prefix = messages[0]['content'] + '

' -%}
{%- else -%}
  {%- set prefix = messages[0]['content'][0]['text'] -%}
{%- endif -%}
{%- for turn in (messages[1:] if has_persona else messages) -%}
  {%- if (turn['role'] == 'user') != (loop.index0 % 2 == 0) -%}{{ raise_exception("Take turns.") }}{%- endif -%}
  {{ '<start_of_turn>' + ('model' if turn['role'] == 'assistant' else 'user') + '
' + (prefix if loop.first else "") }}
  {%- if turn['content'] is string -%}
    {{ turn['content'] | trim }}
  {%- elif turn['content'] is iterable -%}
    {%- for part in turn['content'] -%}{{ part['text'] | trim }}{%- endfor -%}
  {%- endif -%}
  {{ '<end_of_turn>\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{'<start_of_turn>model\n'}}{%- endif -%}
"""

# Like Granite 3.1's: a dated persona by default, tests on variables that nobody set, and the prompt inside the loop.
DATED = r"""
{%- if messages[0]['role'] == 'system' %}
  {%- set persona, turns = messages[0]['content'], messages[1:] %}
{%- else %}
  {%- set persona = "It is " + strftime_now('%d %B %Y') + "." %}
  {%- if 'sources' in controls and documents %}{% set persona = persona + ' Cite them.' %}{% endif %}
  {%- set turns = messages %}
{%- endif %}
{{- '<|start_of_role|>system<|end_of_role|>' + persona + eos_token + '\n' }}
{%- for turn in turns %}
  {{- '<|start_of_role|>' + turn['role'] + '<|end_of_role|>' + turn['content'] + eos_token + '\n' }}
  {%- if loop.last and add_generation_prompt %}
    {{- '<|start_of_role|>assistant' + (' ' + controls | tojson() if controls else '') + '<|end_of_role|>' }}
  {%- endif %}
{%- endfor %}
"""

# Like SmolLM3's: the persona can switch thinking, and the assistant's turns are marked for training.
MARKED = r"""
{# ── the mode ── #}
{%- set mode = "/think" if enable_thinking is not defined or enable_thinking else "/no_think" -%}
{%- if messages[0].role == "system" -%}
  {%- if "/think" in messages[0].content -%}{%- set mode = "/think" -%}{%- endif -%}
  {%- set persona = messages[0].content.replace("/no_think", "").replace("/think", "").rstrip() -%}
{%- endif -%}
{{- "<|im_start|>system\n" ~ strftime_now("%d %B %Y") ~ ", " + mode + "\n" -}}
{{- persona if persona else "Be brief." -}}
{%- if xml_tools or python_tools or tools -%}{{- "Tools" -}}{%- endif -%}
{%- for turn in messages -%}
  {%- if turn.role == "user" -%}
    {{ "<|im_start|>user\n" + turn.content + "<|im_end|>\n" }}
  {%- elif turn.role == "assistant" -%}
    {% generation %}
    {%- set empty = "" if mode == "/think" else "<think>\n\n</think>\n" -%}
    {{ "<|im_start|>assistant\n" + empty + turn.content.lstrip("\n") + "<|im_end|>\n" }}
    {%- endgeneration %}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{ "<|im_start|>assistant\n" + ("" if mode == "/think" else "<think>\n\n</think>\n") }}
{%- endif -%}
"""

# Like Ministral 3's: tokens around the persona, which has a default, and a first pass that checks the turns.
SYSTEM_TOKENS = r"""
{%- set usual = 'You are a model. It is {today}.' %}
{{- bos_token }}
{%- set has_persona = messages[0]['role'] == 'system' %}
{{- '[SYSTEM_PROMPT]' + (messages[0]['content'] if has_persona else usual) + '[/SYSTEM_PROMPT]' -}}
{%- if tools is defined and tools is not none and tools|length > 0 %}{{ tools|tojson }}{% endif %}
{%- set turns = messages[1:] if has_persona else messages %}
{%- set check = namespace(count=0) %}
{%- for turn in turns %}
  {%- if turn.tool_calls is not defined or turn.tool_calls is none or turn.tool_calls | length == 0 %}
    {%- if turn['role'] != ('assistant' if check.count % 2 else 'user') %}
      {{- raise_exception('It is not the turn of the ' + turn['role'] + '.') }}
    {%- endif %}
    {%- set check.count = check.count + 1 %}
  {%- endif %}
{%- endfor %}
{%- for turn in turns %}
  {%- if turn['content'] is not string %}
    {{- turn['content'] | sort(attribute='type') | map(attribute='text') | join }}
  {%- elif turn['role'] == 'user' %}
    {{- '[INST]' + turn['content'] + '[/INST]' }}
  {%- else %}
    {{- turn['content'] + eos_token }}
  {%- endif %}
{%- endfor %}
"""

# As in some models that also read images, it takes content only as a list of parts.
ONLY_PARTS = r"""
{%- for turn in messages %}
  {{- turn.role | upper + ': ' }}
  {%- for part in turn.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}
  {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}ASSISTANT:{% endif %}
"""

FAMILIES = [CHATML, THINKING, LAST_INSTRUCTION, NO_SYSTEM, HEADERS]
NEWER_FAMILIES = {
    "qwen3.5": NEEDS_A_QUESTION,
    "gemma3": PERSONA_AS_PREFIX,
    "granite": DATED,
    "smollm3": MARKED,
    "ministral3": SYSTEM_TOKENS,
    "only-parts": ONLY_PARTS,
}

# In each, `m` is the first message and `s` its text.
EXPRESSIONS = r"""
tools is iterable and tools | length > 0 ;; tools is none, documents is none, tools is defined, not tools
tools is sequence, tools is mapping, s is sequence, m is sequence, s is iterable, m is iterable, 3 is iterable
missing is iterable, missing is sequence, missing is none, missing is string, missing | length, missing | list
true, false, none ;; [1, 'a', none, true, 1.5, "it's"] ;; m ;; {'b': 1, 'a': [2]} ;; (1,) ;; 4 / 2, 7 // 2, 2 ** 3
none ;; true ;; missing ;; m.missing ;; none ~ true ~ 1 ~ missing ~ 1.0 ;; none | string ;; [none] | string
'%s' % s ;; '%s: %d, %05.1f%%' % (m.role, 3, 2.5) ;; '%(role)s' % m ;; '%s' % [1, 2] ;; '%s' % none
7 % 3, -7 % 3, 2 * 5 % 3, 7.5 % 2 ;; '%s!' % s | upper ;; '%s-%s' | format(1, 'b') ;; '{}:{x}'.format(1, x=s)
s.rsplit(' ', 1) ;; s.rsplit() ;; s.rsplit(None, 1) ;; s.rsplit('e', maxsplit=2)[-1] ;; s.split(maxsplit=1)
s.split() ;; s.split(' ') ;; s.split(sep='e', maxsplit=1) ;; ''.split(), ''.split(',') ;; s.splitlines()
s.partition('歪')[2] ;; s.rpartition(' ')[0] ;; s.partition('no') | list ;; s.rpartition('no') | list
s.removeprefix(' The'), s.removesuffix('\n'), s.removeprefix('x') ;; s.strip(), s.lstrip(' T'), s.rstrip('\n. ')
s.find('café'), s.rfind('e'), s.find('e', 5), s.find('e', -6, -1), s.find('zz'), s.index('歪'), s.rindex(' ')
s[s.find('歪'):] ;; s[::-1] ;; s[1:-2:2] ;; s[-1], s[0] ;; s | length ;; s.count('e') ;; messages[::-1][0].role
s.startswith((' T', 'x')), s.endswith('\n'), '歪' in s, 'x' not in s, 'role' in m, m.role in ['user']
s.upper(), s.lower(), s.title(), s.capitalize(), s.casefold() ;; s | title ;; s | capitalize ;; s | upper
'a'.ljust(3, '.'), 'a'.rjust(3), 'ab'.center(5, '*'), 'a'.center(4), '7'.zfill(3) ;; 'a' | center(4)
s.replace('e', '3'), s.replace('e', '3', 1) ;; s | replace('e', '3', 1) ;; s | replace('e', 3, count=2)
', '.join(['a', 'b']) ;; [1, none, 'a'] | join ;; messages | join('|', attribute='role') ;; 'ab' | join(d='-')
m.get('role'), m.get('no'), m.get('no', 1), m.keys() | list, m.values() | list, m.items() | list, m.copy()
m | items | list ;; m | dictsort ;; m | list ;; m | length ;; [3, 1].index(1), [1, 1].count(1) ;; dict(b=1, a=2)
missing | default('x'), '' | default('x'), '' | default('x', true), '' | d('x', boolean=true), none | default('x')
missing | default ;; missing | default(none) is none ;; m.missing or 'x' ;; 'x' if false ;; s and 'y'
m | tojson ;; messages | tojson(indent=2) ;; m | tojson(ensure_ascii=true) ;; m | tojson(sort_keys=true)
{'b': [1, 2.0, none, true], 'a': {}} | tojson(separators=(',', ':')) ;; [[], {'a': [1]}] | tojson(indent='\t')
'<a href="x">&\'\\\t😀' | tojson ;; '😀' | tojson(true) ;; m | tojson(ensure_ascii=false, indent=none)
m | tojson | safe ;; {1: 2} | tojson ;; [1] | tojson(indent=0) ;; '<b>&' | e ;; '<b>&"'
'a\n\nb\n' | indent ;; 'a\n\nb' | indent(2, true) ;; 'a\n\nb' | indent(width='> ', first=true, blank=true)
s | trim ;; 'xax' | trim('x') ;; none | trim ;; 3 | trim ;; missing | trim ;; s | wordcount
s | truncate(12) ;; s | truncate(12, true, '…', 0) ;; s | truncate(length=99)
'3' | int + 1, 'x' | int, 'x' | int(5), 2.7 | int, '2.5' | float, 2.56 | round(1), -2 | abs, 7 | string
messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | map('trim') | list
messages | rejectattr('role', 'in', ['user']) | list | length ;; messages | selectattr('tool_calls') | list
messages | selectattr('name', 'undefined') | list | count ;; messages | map(attribute='no', default=1) | list
(messages | first).role, (messages | last).role ;; messages | reverse | map(attribute='role') | join
['b', 'A', 'b'] | unique | list, ['b', 'A'] | sort, [1, 2] | sum, [1, 2] | max, [0, 1] | select | list
range(3) | list, range(5, 0, -2) | list ;; [1] + [2], [0] * 2, '-' * 3 ;; messages[:1] + messages[2:]
1 < 2 < 3, 1 == 1.0, 'a' < 'b', not 1 == 2, true is boolean, 1 is number, 1 is integer, none is sameas none
'a' 'b' ;; '\x41\u00e9\t\'\"\\' ;; 'a\db' ;; True, False, None ;; -1 | abs ;; 1e3, 1_000, 0.1 + 0.2
bos_token, eos_token, unk_token, pad_token is defined, sep_token, image_token, add_generation_prompt, debug is defined
strftime_now('%Y') | length, strftime_now is defined ;; mood, limits.low, limits | tojson, enable_thinking
messages[9] is defined, messages[-1].role, m['role'], m.name is defined, messages[1:] | length
raise_exception('no') ;; missing.field ;; s + 1 ;; s + none ;; s.index('zz') ;; messages.append(1) ;; s | nonsense
"""

STATEMENTS = [
    "{%generation%}a{%endgeneration%} {%-  generation  -%} b {%+ endgeneration\n%}c",
    "{% generation %}\n  {% set x = 1 %}\n{{ x }}\n{% endgeneration %}\n{{ x is defined }}",
    "a\r\n{% if true %}\r\nb\r\n{% endif %}\r\n{{ 'c\r\nd' }}\re\r\n",
    "a\n\n",
    "  {% if true %}\n  a\n  {% endif %}  \n\t{# note #}\nb {#- note -#} c\n  {{ 1 }}\n  {%+ if true +%}\nd{% endif %}",
    "{% raw %}{{ a }}{% endraw %}\n{% filter upper %}a{% endfilter %}{% set x %} b {% endset %}{{ x | trim }}",
    "{% for m in messages if m.role == 'user' %}{{ [loop.index, loop.length, loop.revindex0, loop.last] }}{% endfor %}",
    "{% for m in messages %}{{ loop.previtem.role if not loop.first }}{{ loop.nextitem is defined }}{% endfor %}",
    "{% for m in messages %}{{ loop.cycle('a', 'b') }}{{ loop.changed(m.role) }}{% endfor %}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in missing %}c{% endfor %}",
    "{% for key, value in messages[0].items() %}{{ key }}={{ value }};{% endfor %}",
    "{% set x = 1 %}{% for _ in range(2) %}{% set x = x + 1 %}{{ x }}{% endfor %}{{ x }}",
    "{% set ns = namespace(all=[], n=0) %}{% for m in messages %}{% set ns.all = ns.all + [m.role] %}{% endfor %}"
    "{{ ns.all }}",
    "{% set a, b = messages[0].content.split('歪') %}{{ b }}{% set ns = namespace({'a': 1}) %}{{ ns.a }}",
    "{% macro f(a, b='x') -%}{{ '%s%s' % (a, b) }}{%- endmacro %}{{ f(1) }}{{ f(1, b=2) | length }}{{ f(3) + 'y' }}",
    "{% macro f() %}[{{ caller() }}]{% endmacro %}{% call f() %}a{% endcall %}",
    "{% set comma = joiner(', ') %}{% set c = cycler('a', 'b') %}"
    "{% for _ in 'xyz' %}{{ comma() }}{{ c.next() }}{% endfor %}",
    "{% for role, turns in messages | groupby('role') %}{{ role }}{{ turns | length }}{% endfor %}",
    "{% if messages[0].content is not string %}parts{% elif tools %}tools{% else %}text{% endif %}",
    "{% set tools = tools or [] %}{% for tool in tools %}{{ tool }}{% endfor %}{{ tools | length }}",
]


def idioms() -> list[str]:
    expressions = [part.strip() for line in EXPRESSIONS.strip().splitlines() for part in line.split(";;")]
    opening = "{% set m = messages[0] %}{% set s = m.content %}"
    return [f"{opening}{{{{ ({expression}) }}}}" for expression in expressions] + STATEMENTS
