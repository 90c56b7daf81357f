"""Changes to a program's text that know its structure, so that many of the results are still programs."""

import re
from collections import defaultdict

import hlow
from hlow.frontends.hlo.spellings import OPS
from hlow.frontends.stablehlo.legalisation import HANDLERS
from hlow.ir import DType, Op
from hlow.ir.dtypes import BY_TEXT

SIZES = [
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    16,
    17,
    33,
    64,
    129,
    1000,
    4097,
    70001,
    2**31 - 1,
    2**31,
    2**32 + 1,
    2**40,
    2**47,
]
NUMBERS = [*SIZES, -1, -1, -2, -5, -(2**31), -(2**47), 2**48, 2**63 - 1, 2**63, -(2**63), 2**64, 10**30]
FLOATS = [
    "0.0",
    "-0.0",
    "1.5",
    "1e999",
    "1.0e-320",
    "nan",
    "-inf",
    "nan(0x0)",
    "0x7FC00000",
    "true",
    "(1.0, 2.0)",
    "...",
]
JUNK = [
    *"\"'\\(){}[]<>,:=%@#^!?*-.x \n\t\0é٣\ud800\udc80",
    "/*",
    "//",
    "->",
    "<=",
    "loc(",
    "{-#",
    "```",
    "\\x",
    "9" * 5000,
]

_NUMBER = re.compile(r"(?:(?<![\w.%#])|(?<=[0-9?]x)|(?<=[0-9]_))-?[0-9]{1,20}(?![0-9.])")
_LITERAL = re.compile(r"(?<![\w%#.])-?[0-9]+\.[0-9]*(?:[eE][-+]?[0-9]+)?|(?<=constant\()[^{}()]+|(?<=dense<)[^[>]+")
_LIST = re.compile(r"(?<=[\[{(])[^][{}()\n]*(?=[]})])|(?<=i64:)[^>]*")
_WORD = re.compile(r"(?<![\w%@.])(?:[A-Z][A-Z_]+|true|false|rng_\w+)\b")
_STRING = re.compile(r'(?<=custom_call_target=")[^"]*|(?<=custom_call @)[\w.$]+|(?<=config = ")[^"]*')
_WRONG_RESULT = re.compile(r"the results? (?:is |are \()(\w+)\[([0-9,]*)\]\)?, not \(?(\w+)\[([0-9,]*)\]")
_TOKEN = re.compile(r"[\w.%-]+|\S")
_ENTRY = re.compile(r"(?<=[{,]) ?([\w.-]+) ?= ?(?:\{[^{}]*\}|\[[^][]*\]|\w*<[^<>]*>|[^,{}<>\n]*)(?=[,}>\n])")


class Language:
    """What the mutations need to know of HLO or MLIR."""

    @staticmethod
    def of(text):
        return MLIR if "func.func" in text else HLO


class HLO(Language):
    dtypes = tuple(dtype.text for dtype in DType)
    dtype = re.compile(r"\b(?:pred|token|[sufc][0-9]\w*|bf16)(?=\[)")
    shape = re.compile(r"\b\w+\[[0-9,<=]*\](?:\{[^{}]*\})?")
    opcodes = (*[name for name in OPS if not name.endswith("-start")], "copy-start", "library-call", "host-call")
    opcode = re.compile(r"(?<= )[a-z][a-z0-9-]+(?=\()")
    name = re.compile(r"(?<=[( ])%?[A-Za-z_][\w.-]*(?=[,)])")
    definition = re.compile(r"(%?[\w.-]+) = ")
    constant = re.compile(r"\b(\w++)(\[[0-9,]+\])(?:\{[0-9,]*\})? constant\(\{[^\n]*\}\)")
    splat = r"\1\2 broadcast(\1[] constant(1))"

    @staticmethod
    def spelled(dtype, sizes):
        return f"{dtype}[{sizes}]"

    @staticmethod
    def reshaped(random, shape):
        dtype, sizes = re.match(r"(\w+)\[(.*)\]", shape).groups()
        sizes = _resized(random, sizes.split(",") if sizes else [], lambda size: f"<={size}")
        axes = random.sample(range(len(sizes)), len(sizes))
        layout = "{" + ",".join(map(str, axes)) + "}" if random.random() < 0.3 else ""
        array = f"{dtype}[{','.join(sizes)}]{layout}"
        return random.choice([array] * 12 + [f"({shape})", f"({shape}, {array})", "()", "token[]"])


class MLIR(Language):
    dtypes = tuple(dtype.mlir for dtype in DType)
    dtype = re.compile(r"(?<=[<x])(?:complex<\w+>|u?i[0-9]+|b?f[0-9]\w*)(?=>)")
    shape = re.compile(r"tensor<[\w?]+(?:<\w+>)?>")
    opcodes = tuple(name for name in HANDLERS if not name.startswith("mhlo."))
    opcode = re.compile(r"(?<!#)\b(?:stablehlo|chlo|check|sdy)\.(?!return|token)\w+")
    name = re.compile(r"%[\w#]+(?![\w#]|(?::[0-9]+)? =|: )")
    definition = re.compile(r"(%\w+)(?: = |: )")
    constant = re.compile(r'(?<=constant )dense<[\["][^>]*>(?= : tensor<[0-9x]*b?f)')
    splat = "dense<1.0>"

    @staticmethod
    def spelled(dtype, sizes):
        return f"tensor<{'x'.join([*filter(None, sizes.split(',')), BY_TEXT[dtype].mlir])}>"

    @staticmethod
    def reshaped(random, shape):
        sizes, dtype = re.match(r"tensor<((?:[0-9?]+x)*)(.*)>", shape).groups()
        sizes = _resized(random, sizes.split("x")[:-1], lambda size: "?")
        bounds = ", ".join("4" if size == "?" else "?" for size in sizes)
        encoding = f", #stablehlo.bounds<{bounds}>" if "?" in sizes and random.random() < 0.5 else ""
        array = f"tensor<{'x'.join([*sizes, dtype])}{encoding}>"
        return random.choice([array] * 12 + [f"tuple<{shape}>", "tuple<>", "!stablehlo.token"])


def _resized(random, sizes, made_dynamic):
    place, size = random.randint(0, len(sizes)), str(random.choice(SIZES))
    old = sizes[place : place + 1]
    new = random.choice([[size], [size], [size, *old], [], old, [made_dynamic(each) for each in old]])
    return sizes[:place] + new + sizes[place + 1 :]


class Mutator:
    """Makes variants of some seed programs. Every op in them is as likely as any other to be in the next variant."""

    def __init__(self, seeds):
        self.by_op, self.lines, self.entries = defaultdict(list), defaultdict(list), defaultdict(set)
        for seed in seeds:
            language = Language.of(seed)
            for op in dict.fromkeys(language.opcode.findall(seed) + _STRING.findall(seed)):
                self.by_op[op].append(seed)
            for line in seed.splitlines(keepends=True):
                if op := language.opcode.search(line):
                    self.lines[op[0]].append(line)
                    self.entries[op[0]].update(found[0] for found in _ENTRY.finditer(line))
        self.entries = {op: sorted(entries) for op, entries in self.entries.items() if entries}
        self.ops = sorted(self.by_op)
        everything = "\n".join(seeds)
        self.words, self.strings = (sorted(set(each.findall(everything))) for each in (_WORD, _STRING))

    def seed(self, random):
        return random.choice(self.by_op[random.choice(self.ops)])

    def mutate(self, random, text):
        changes = [self.number, self.dtype, self.shape] * 4 + [self.opcode, self.operand, self.listing, self.entry] * 2
        changes += [self.literal, self.word, self.line, self.splice, self.splice, self.damage]
        language, old = Language.of(text), text
        for _ in range(random.choice([1, 1, 1, 2, 2, 3, 5])):
            text = random.choice(changes)(random, text, language)
        if random.random() < 0.7:
            text = language.constant.sub(language.splat, text)
            text = _without_inferred_shapes(text) if language is HLO else text
        return self.damage(random, text, language) if text == old else text

    def repair(self, text):
        """Give results the types that their ops say they have, so that a changed attribute reaches the compilers."""
        language = Language.of(text)
        for _ in range(3):
            try:
                hlow.parse(text)
                break
            except Exception as error:  # any that is a fault comes again when the text is checked
                if not (found := _WRONG_RESULT.search(str(error))):
                    break
                right, wrong = language.spelled(*found.group(1, 2)), language.spelled(*found.group(3, 4))
                start = text.rfind("\n", 0, error.span.start) + 1 if language is HLO else error.span.start
                text = text[:start] + text[start:].replace(wrong, right)
                text = re.sub(rf"(func.*->.*){re.escape(wrong)}", rf"\g<1>{right}", text)
        return text

    def number(self, random, text, language):
        return _replace(random, text, _NUMBER, lambda old: random.choice([int(old) + 1, int(old) - 1, *NUMBERS]))

    def dtype(self, random, text, language):
        return _replace(random, text, language.dtype, lambda old: random.choice(language.dtypes), everywhere=0.8)

    def shape(self, random, text, language):
        return _replace(random, text, language.shape, lambda old: language.reshaped(random, old), everywhere=0.7)

    def opcode(self, random, text, language):
        return _replace(random, text, language.opcode, lambda old: random.choice(language.opcodes), everywhere=0)

    def operand(self, random, text, language):
        names = language.definition.findall(text) or ["%x"]
        return _replace(random, text, language.name, lambda old: random.choice(names), everywhere=0)

    def literal(self, random, text, language):
        return _replace(random, text, _LITERAL, lambda old: random.choice(FLOATS + NUMBERS), everywhere=0)

    def word(self, random, text, language):
        pattern, words = random.choice([(_WORD, self.words), (_STRING, self.strings or [""])])
        flipped = {"true": "false", "false": "true"}
        return _replace(random, text, pattern, lambda old: flipped.get(old) or random.choice(words), everywhere=0)

    def listing(self, random, text, language):
        return _replace(random, text, _LIST, lambda old: ",".join(_rearranged(random, old.split(","))), everywhere=0.2)

    def line(self, random, text, language):
        return "\n".join(_rearranged(random, text.split("\n")))

    def entry(self, random, text, language):
        """Drop an attribute, or swap in one that such an op has elsewhere."""
        ops = [op for op in language.opcode.findall(text) if op in self.entries] or sorted(self.entries)
        new = random.choice(self.entries[op := random.choice(ops)])
        if language is HLO and f" {new.partition('=')[0].strip()}=" not in text:
            return re.sub(rf" {op}\(.*", lambda line: f"{line[0]},{new}", text, count=1)
        alike = re.compile(rf"(?= ?{re.escape(new.partition('=')[0].strip())} ?=){_ENTRY.pattern}")
        if random.random() < 0.7:
            return _replace(random, text, alike, lambda old: new, everywhere=0)
        return _replace(random, text, re.compile("," + _ENTRY.pattern), lambda old: "", everywhere=0)

    def splice(self, random, text, language):
        """Put another program's instruction in the place of one here, on this program's values."""
        lines = text.splitlines(keepends=True)
        places = [i for i, line in enumerate(lines) if language.definition.search(line)]
        ops = [op for op in self.lines if ("." in op) == (language is MLIR)]
        if not places or not ops:
            return text
        place, new = random.choice(places[-3:]), random.choice(self.lines[random.choice(ops)])
        names = language.definition.findall("".join(lines[:place]))[-4:] or ["%x"]
        new = language.name.sub(lambda old: random.choice(names), new.partition(" = ")[2])
        if language is MLIR and (shapes := language.shape.findall(lines[place])):
            new = language.shape.sub(lambda old: random.choice(shapes), new)
        lines[place] = f"{lines[place].partition(' = ')[0]} = {new}"
        return "".join(lines)

    def damage(self, random, text, language):
        place, other = random.randint(0, len(text)), random.choice(_TOKEN.findall(self.seed(random)))
        if random.random() < 0.5:
            return _replace(random, text, _TOKEN, lambda old: random.choice(["", other, *JUNK]), everywhere=0.1)
        return text[:place] + random.choice([other, *JUNK]) + text[place + random.choice([0, 0, 1, 5, len(text)]) :]


def _replace(random, text, pattern, change, everywhere=0.5):
    """Change one match; or, with the chance `everywhere`, all that are like it."""
    if not (matches := list(pattern.finditer(text))):
        return text
    chosen = random.choice(matches)
    new = str(change(chosen[0]))
    if random.random() < everywhere:
        return pattern.sub(lambda found: new if found[0] == chosen[0] else found[0], text)
    return text[: chosen.start()] + new + text[chosen.end() :]


def _rearranged(random, items):
    i, j = random.randrange(len(items)), random.randrange(len(items))
    swapped = list(items)
    swapped[i], swapped[j] = items[j], items[i]
    return random.choice([swapped, swapped, items[:i] + items[i + 1 :], [*items[:i], items[j], *items[i:]], items[:i]])


_INFERRED = "|".join(op.text for op in Op if not op.row.declared and op is not Op.CONSTANT)
_RESULT_SHAPE = re.compile(rf"(?<= = )(?:\([^\n=]*\)|\S+) (?=(?:{_INFERRED})\()")
_OPERAND_SHAPE = re.compile(rf"(?<=[( ])(?<!= ){HLO.shape.pattern} (?=%?[\w.-]+[,)])")
_SIGNATURE = re.compile(r" \([^\n]*\) -> [^\n]*(?= \{$)", re.MULTILINE)


def _without_inferred_shapes(text):
    """What follows from the operands then follows their changes."""
    return _SIGNATURE.sub("", _OPERAND_SHAPE.sub("", _RESULT_SHAPE.sub("", text)))
