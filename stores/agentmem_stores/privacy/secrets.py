"""Finds secrets in a text: by a vendor's prefix, by the syntax around them, or by the name that they are given."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

Offsets = tuple[int, int]

# A word also starts after an escaped line break or a character of a script without spaces.
_START = r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nrt])|(?<=%[23]\w))"
_PREFIXES = (
    r"sk[-_]|[rp]k_(?:live|test)_|whsec_|xox\w[-.]|xapp-|gl(?:pat|rt|ptt|dt|cbt|sa|c)[-_]|gh[pousr]_|github_pat_|hf_",
    r"npm_|pypi-|gsk_|xai-|pplx-|r8_|nvapi-|tvly-|fw_|csk-|pcsk_|lsv2_|ls__|fc-|jina_|tgp_|wandb_|ya29\.|1//0|GOCSPX-",
    r"AIza|hv[sbr]\.|do[opr]_v1_|dckr_pat_|shp(?:at|ca|pa|ss)_|sq0\w{3}-|SG\.|dapi|dp\.(?:st|pt|ct|sa)\.|lin_api_|ntn_",
    r"secret_|sbp_|sb_secret_|sntry[su]_|pul-|PMAK-|NRAK-|ATATT|ATBB|tskey-|xkeysib-|figd_|pscale_\w{1,40}_|nfp_|rnd_|vcp_",
    r"AGE-SECRET-KEY-|ops_|phx_|sq[apu]_|rubygems_|cio|EAA|fo1_|fm2_|HRKU-|key-|re_|pat(?=\w{14}\.)|SK(?=[\da-f]{32})",
)
_VENDOR = re.compile(rf"{_START}(?:{'|'.join(_PREFIXES)})(?:[\w-]|(?<=\w)\.(?=[\w-]{{12}})){{16,}}=*", re.ASCII)
_LONG_WORD = re.compile(r"[A-Za-z0-9]{12}")
_QUOTED = r"""\\?["'`](?P<quoted>(?:[^"'`\\\n]|\\(?![n"'`])){2,8000})\\?["'`]"""
_VALUE = rf"""(?:{_QUOTED}|(?P<bare>[^\s"'`,;\\<>\x1b\u3000-\u9fff\uff00-\uffef]{{2,8000}}))"""
_ARGUMENTS = r"\b[^\n|;&]{0,200}? "
_USER = r"""\\?["'][^"'\n]{1,100}["'], ?"""
# A pattern is skipped unless the lower-cased text has one of its markers, since that is far quicker than a search.
_SYNTAX = [
    (markers.split(), re.compile(pattern))
    for markers, pattern in (
        ("private", r"(?s)(?P<bare>-----BEGIN [A-Z ]{0,30}PRIVATE KEY.*?(?:-----END [A-Z ]{0,40}-----|\Z))"),
        ("://", r"://(?P<bare>[^\s/:@]{0,100}:[^\s/]{1,300}|[\w-]{20,300})@[\w\[.-]"),
        ("@tcp(", r":(?P<bare>[^\s:]{3,200})@tcp\("),
        ("sqlplus jdbc:", r"(?:sqlplus |thin:)\w+/(?P<bare>\S{3,200})@"),
        ("eyj", rf"{_START}(?P<bare>eyJ[\w-]{{8,}}\.[\w-]{{8,}}\.[\w-]*)"),
        ("akia asia", rf"{_START}(?P<bare>A[KS]IA[A-Z\d]{{16}})"),
        (":aa", r"(?<!\d)(?P<bare>\d{8,10}:AA[\w-]{30,})"),
        (".atlasv1.", r"(?<!\w)(?P<bare>\w{14}\.atlasv1\.[\w=-]{20,})"),
        ("hook", r"(?:hooks\.[\w.]{1,40}/\w+|/webhooks?\w{0,2})/(?P<bare>(?=[\w/@-]{0,99}\d)[\w/@-]{24,})"),
        ("bearer", r"[Bb]earer (?P<bare>[\w.~+/=|-]{12,})"),
        (
            "authorization",
            r"""(?i)authorization[\\"'\]]{0,3} ?[:=,][\\"' ]{0,3}[\w-]+ (?P<bare>[\w.~+/=:-]{8,})""",
        ),
        ("cookie", r"""(?i)(?:cookie\W{1,6}|curl\b[^\n]{0,200}? -b ["']?)(?P<cookies>[\w.-]+=[^\n"'\\]{6,8000})"""),
        ("curl http", rf"""(?:curl|https?){_ARGUMENTS}?(?:-u|--user|-a|--auth)[ =]?["']?[^\s:]*:(?P<bare>[^\s"']+)"""),
        ("mysql mariadb 7z", rf"(?:mysql\w{{0,40}}|mariadb[\w-]{{0,40}}|7z){_ARGUMENTS}-p{_VALUE}"),
        ("sshpass login mongo", rf"(?:sshpass|login|mongo\w{{0,40}}){_ARGUMENTS}-p ?{_VALUE}"),
        ("login", r"\blogin (?:--\w+ )?(?P<bare>(?=\w*\d)(?=\w*[A-Za-z])\w{24,500})(?![\w.@/-])"),
        (
            "echo cat printenv",
            r"(?im)\b(?:echo|cat|printenv) \S{0,80}(?:password|secret|token|[_./-]key)\W?(?:\n|\\n)"
            r"(?P<bare>[^\s\\]{8,})$",
        ),
        (
            "phrase mnemonic",
            r"(?i:(?:recovery|seed)[ _]phrase|mnemonic)(?: is)?\W{1,4}(?P<bare>(?:[a-z]{3,8} ){11,23}[a-z]{3,8})",
        ),
        ("code", r"(?i)\b(?:backup|recovery|2fa|mfa|otp|one-time) code(?: is)?:? (?P<bare>(?=[\w-]*\d)[\w-]{6,24})"),
        ("redis-cli", rf"redis-cli{_ARGUMENTS}-a {_VALUE}"),
        ("sqlcmd zip mosquitto", rf"(?:sqlcmd|zip|mosquitto_\w{{1,40}}){_ARGUMENTS}-P {_VALUE}"),
        ("ldap", rf"ldap\w{{1,40}}{_ARGUMENTS}-w {_VALUE}"),
        ("htpasswd", r"(?m)htpasswd [^\n]{0,40}?-\w*b\w* (?:\S+ ){1,3}?(?P<bare>\S+)$"),
        ("pass:", rf"-pass(?:in|out|word)? pass:{_VALUE}"),
        ("| ", rf"echo (?:-n )?{_VALUE} ?\| ?(?:sudo -S|(?:sudo )?(?:ch)?passwd|[^\n|]{{0,99}}(?:stdin|with-token))"),
        ("identified password", rf"(?i)(?:identified (?:with \w+ )?by|(?:with|encrypted|login) password) {_QUOTED}"),
        ("auth login credential", rf"(?i)(?:auth ?= ?|basicauth|\.login|credentials?)\({_USER}{_QUOTED}"),
        ("securestring", rf"(?i)ConvertTo-SecureString (?:-String )?{_QUOTED}"),
        ("machine", r"machine \S+\s+login \S+\s+password (?P<bare>\S+)"),
        (":5432:", r":5432:[^\s:]+:[^\s:]+:(?P<bare>[^\s\\]+)"),
        ("$", r"(?P<bare>\$(?:[156y]|2[aby]|apr1|argon2\w+)\$[\w./$=,+]{20,})"),
    )
]
_PASSWORD = "passwort|kennwort|wachtwoord|contraseña|senha|mot de passe|ароль|密码|密钥|パスワード|비밀번호"
_SECRET_WORD = re.compile(
    rf"{_PASSWORD}|pass|pwd|pw\b|psk|secret|token|key|cred|auth|sig\b|signature|sess|pin\b|pat\b|salt"
)
# Prose has too many forms to list, so near these words, anything that looks like a password or a key is a secret.
_NEARBY = [
    (re.compile(words), re.compile(rf"""(?<![^\s"'`(:=/>]){value}(?=[.,)]?(?:[\s"'`<\\]|$))""", re.ASCII), before)
    for words, value, before in (
        (
            rf"{_PASSWORD}|pass(?:word|phrase|wd)|\b(?:log(?:ged|ging|s)? ?in|sign(?:ed)? ?in|cred(?:ential)?s)\b",
            r"(?=\S{0,63}\d)(?=\S{0,63}[a-z]{2})(?=[\w-]{0,63}[A-Z!#$%^&*@])[\w!#$%^&*@+?-]{8,64}(?!\.\w)",
            40,
        ),
        (r"secret|token\b|(?<!public.)key\b", r"(?=\S{0,99}[A-Z])(?=\S{0,99}[a-z])[\w+-]{24,500}={0,2}", 0),
    )
]
_REACH = 70
_ID = re.compile(r"[a-z]{2,10}_\w+")
_HEADER = re.compile(r"(?m)^\w{1,40}([,\t])\w{1,40}(?:\1\w{1,40}){0,60}$")
_LINE = re.compile(".+")
_COLUMN = re.compile("passw|secret|token|api_?key")
_NAME_START = re.compile(r"[\w.-]{0,60}$", re.ASCII)
_NAME_END = re.compile(r"[\w.-]{0,40}", re.ASCII)
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033)\[[\d;]{0,30}[mK]")
_CLOSED = r"""\\?["'`*]{0,2}\]?"""
_EQUALS = r"[ \t]{0,40}(?::=|=>|\?=|[:=\uff1a])\**[ \t]{0,40}"
_WRAPPER = r"(?:\[\]byte|(?:new )?(?:Secret\w*|String(?:::from)?|Buffer\.from|Some))\("
# These match what may come between a name and its value, including a declaration's type and a string's prefix.
_LINKS = (
    rf"""(?P<assigned>{_CLOSED}(?:(?:: ?&?[\w' ]{{1,16}}?)?{_EQUALS}(?:[bfr]|{_WRAPPER})?(?=["'])|{_EQUALS}))""",
    r"""(?P<tagged>\\?["']?>\s?(?:<value>|<!\[CDATA\[)?|\\?["']?,?(?:\s|\\n){1,40}\\?["']?value\\?["']?[:=] ?)""",
    r"""(?P<argument>\\?["']\)?(?:, ?| ?\|\| ?| or |\.fill\()(?=\\?["'])|\()""",
    r"(?P<spoken>(?: [\w'.@-]{1,30}){0,6}?(?: (?:is|was|to|ist|es|est|be)(?: now| still| just)?:?|:)\s{1,4}|是|は|为)",
    r"(?P<spaced>[ \t|│]{1,60})(?![\w-]+=[^\s=])",
)
_AFTER_NAME = [re.compile(link + _VALUE) for link in _LINKS]
_SURE_SECRET_NAME = re.compile(
    rf"(?:{_PASSWORD}|pass(?:word|wd|phrase|code)|(?<![a-z])(?:pass|pwd|pw|pin|psk)|secret"
    r"|(?:require|store|key|db)pass"
    r"|token|(?:api|access|private|secret|account|master|signing|encryption|license)_?key|masterauth)$"
)
_NO_SECRET = re.compile(
    r"(?:file|path|dir|url|uri|name|id|ids|type|count|length|ref|arn|endpoint|at|hash|fingerprint|tokens|izer|keys)$"
    r"|(?:cache|public|pub|primary|foreign|sort|partition|idempotency|object|row|issue|project|host)_?key"
    r"|(?:page|next|continuation|[be]os|pad|unk|sep|mask|cls|stop|start|end|last|first)_?token"
    r"|author(?!iz)|passed|passenger"
)
_NOT_A_VALUE = re.compile(
    r"(?i)str(?:ing)?|none|null|nil|true|false|yes|no|required|optional|missing|invalid|expired|incorrect|bearer|basic"
    r"|[*x.•…]+|\d{1,3}|[<{\[(%-].*|\$[{(].*|(?-i:\$[A-Z_][A-Z_\d]*|\$[a-z_]+)|your[\w-]*|~?/[\w.-]+/[a-z_./-]*|\w+://.*"
)
_CODE = re.compile(r"[A-Za-z_]+(?:\.\w+)+|[\w.]+[(\[].*|[A-Za-z]+(?:_[A-Za-z]+)+|.*(?i:pass|secret|token|key)\D*")
_CALL = re.compile(r"[A-Za-z_]+[(\[]|[a-z_][a-z\d_]*\(|self\.|[a-z_\d]+(?:\.[a-z_]+)+\W*$|[a-z_]+=\d$")
_DIRECTIVE = re.compile("requirepass|masterauth|rootpw|bindpw")
# This matches ten letters or more, unless they end like the adjective in "the password is incorrect".
_MADE_UP_WORD = re.compile(
    r"[a-z]{10,}(?<!ed|al|ly|ry|id)(?<!ing|ive|ble|ent|ant|ect|ate|ful|ous|ure|ion|ess|ard|ere|ete)"
)
_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}")
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]{1,60})=["']?([^\s"'`]+)""")
_UNBROKEN = re.compile(r"[A-Za-z\d!@#$%^*+]{8,}")
_SHORTEST_SECRET = 6


def speaks_of_secret(text: str) -> bool:
    """Whether the text has a word near which a secret may stand, in a form that `secret_spans` cannot tell."""
    lower = text.lower()
    names = (word for word in re.findall(r"\w+", lower) if word != "pass")  # Alone, "pass" is a verb.
    return any(words.search(lower) for words, _, _ in _NEARBY) or any(map(_SURE_SECRET_NAME.search, names))


def has_unexplained_value(text: str) -> bool:
    """Whether the text has a value that could be a secret, though nothing marks it as one.

    That is a run of letters and digits, or what is assigned to an environment variable or to a name like a key's.
    """
    for name, value in _SETTING.findall(text):
        is_long_enough = len(value) >= _SHORTEST_SECRET or _SURE_SECRET_NAME.search(name.lower())
        if (
            (name.isupper() or _SECRET_WORD.search(name.lower()))
            and is_long_enough
            and not _NOT_A_VALUE.fullmatch(value)
        ):
            return True
    return any(re.search("[A-Za-z]", run) and re.search(r"\d", run) for run in _UNBROKEN.findall(text))


def secret_spans(text: str) -> list[Offsets]:
    """The (start, end) offsets of the secrets in a text. They are in order, and none overlaps another."""
    spans: list[Offsets] = []
    # The search ignores terminal colour codes, so its offsets are shifted back by the codes before them.
    cuts, shifts = list[int](), [0]
    for code in _COLOUR.finditer(text):
        cuts.append(code.start() - shifts[-1])
        shifts.append(shifts[-1] + len(code[0]))
    for start, end in sorted(_candidates(_COLOUR.sub("", text) if cuts else text)):
        start, end = start + shifts[bisect_right(cuts, start)], end + shifts[bisect_left(cuts, end)]
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def _candidates(text: str) -> Iterator[Offsets]:
    lower = text.lower() if text.isascii() else re.sub("[A-Z]+", lambda capitals: capitals[0].lower(), text)
    if _LONG_WORD.search(text):
        yield from (match.span() for match in _VENDOR.finditer(text) if _is_random(match[0][3:], 14))
    for markers, pattern in _SYNTAX:
        for match in pattern.finditer(text) if any(marker in lower for marker in markers) else ():
            if match.lastgroup == "cookies":
                values = re.compile(r"=([^\s;]{8,})").finditer(text, *match.span("cookies"))
                yield from (value.span(1) for value in values if _is_random(value[1], 8))
            elif not _NOT_A_VALUE.fullmatch(match[part := match.lastgroup or 0]) or "PRIVATE" in match[0]:
                yield match.span(part)
    for words, likely, before in _NEARBY:
        for word in words.finditer(lower):
            near = likely.finditer(text, max(0, word.start() - before), word.end() + 8 * _REACH)
            for value in (match for match in near if match.start() < word.end() + _REACH):
                if (
                    _is_random(value[0], 8)
                    and not _ID.fullmatch(value[0])
                    and not _SECRET_WORD.search(value[0].lower())
                ):
                    yield value.span()
    yield from _named(text, lower)
    if "," in text or "\t" in text:
        yield from _in_columns(text, lower)


def _in_columns(text: str, lower: str) -> Iterator[Offsets]:
    """Find the secret cells of a table with a header such as `user,password,role`."""
    # A row may look like a header too, and must not start another pass over the same column.
    read_to: dict[tuple[str, int, int], int] = {}
    for header in _HEADER.finditer(lower) if _COLUMN.search(lower) else ():
        names, start = header[0].split(separator := header[1]), header.end() + 1
        columns = [
            column
            for column, name in enumerate(names)
            if _COLUMN.search(name)
            and _SURE_SECRET_NAME.search(name)
            and read_to.get((separator, len(names), column), 0) < start
        ]
        while columns and (row := _LINE.match(text, start)) and len(cells := row[0].split(separator)) == len(names):
            for column in (column for column in columns if cells[column] and not _NOT_A_VALUE.fullmatch(cells[column])):
                yield (first := start + len(separator.join([*cells[:column], ""]))), first + len(cells[column])
            start = row.end() + 1
        read_to |= {(separator, len(names), column): start for column in columns}


def _named(text: str, lower: str) -> Iterator[Offsets]:
    """Find the values that follow a name such as `api_key` or `password`."""
    end = 0
    for word in _SECRET_WORD.finditer(lower):
        if word.start() >= end:
            before = _NAME_START.search(text, max(0, word.start() - 60), word.start())
            after = _NAME_END.match(text, word.end())
            assert before and after
            end = after.end()
            yield from _named_value(text, text[before.start() : end], end)


def _named_value(text: str, name: str, end: int) -> Iterator[Offsets]:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    if _NO_SECRET.search(words) and "sess" not in words:
        return
    is_sure_name = bool(_SURE_SECRET_NAME.search(words))
    for match in filter(None, (link.match(text, end) for link in _AFTER_NAME)):
        part, link = match.lastgroup or "", next(iter(match.groupdict()))
        value = match[part] if part == "quoted" else re.sub(r"&[\w-]+=.*|[.)}\]]+$", "", match[part])
        if words == "pass" and link in ("spoken", "spaced") and name != "PASS":  # Here "pass" is a verb.
            continue
        if _NOT_A_VALUE.fullmatch(value) or ("sess" in words and _UUID.fullmatch(value)):
            continue
        # A value is a literal, not code, if it ends its line or belongs to an environment variable or a flag.
        is_last = text[match.end() : match.end() + 1] in ("", "\n", "\\", "<", ";", "\x1b")
        is_literal = name.isupper() or name.startswith("--") or (link in ("assigned", "tagged") and is_last)
        if not is_sure_name:
            is_secret = _is_random(value, 16) and " " not in value and (link != "spoken" or "key" in words)
        elif part == "quoted":
            is_secret = (
                link in ("assigned", "tagged")
                or (link == "spaced" and is_last)
                or (link == "argument" and name.startswith("--"))
                or _is_random(value, 6)
                or ("pass" in words and link == "spoken")
            )
        else:
            is_plain = is_literal and (link != "spaced" or name.startswith("--")) and link != "spoken"
            is_secret = _is_random(value, 6) or (is_plain and len(value) >= 4 and not _CODE.fullmatch(value))
            is_secret |= value.isdecimal() and "token" not in words
            is_stated = link == "spoken" and "pass" in words and (is_last or match[part].endswith("."))
            is_secret |= bool(
                (is_stated or (is_last and _DIRECTIVE.fullmatch(words))) and _MADE_UP_WORD.fullmatch(value)
            )
        if is_secret:
            yield match.start(part), match.start(part) + len(value)
            return


def _is_random(value: str, min_length: int) -> bool:
    """Whether the value is unlike a word or an identifier.

    Such a value mixes letters with digits or signs, or changes case often.
    """
    if len(value) < min_length or _CALL.match(value):
        return False
    changes = len(re.findall(r"[a-z](?=[A-Z])", value))
    return bool(re.search("[A-Za-z]", value) and re.search(r"[\d!@#$%^*+]", value)) or changes > max(2, len(value) / 7)
