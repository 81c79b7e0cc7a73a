"""The TextMate grammar, mostly through the Pygments lexer that is made from it."""

import json
import re
import tomllib
from importlib.metadata import EntryPoint

import pytest
from pygments.token import Comment, Error, Keyword, Name, Number, Operator, String

from tests import ROOT
from tests.project.test_docs import PAGES, blocks
from tkc.editors.lexer import GRAMMAR, TkLexer
from tkc.ir.formulas import RESERVED
from tkc.ir.types import TYPES
from tkc.syntax import parser
from tkc.syntax.draft import GUARDS
from tkc.syntax.operations import CONSTANTS, FUNCTIONS, REDUCERS

LARK = (ROOT / "grammars/tk.lark").read_text(encoding="utf-8")


def words_of(text, token):
    return [word for kind, word in TkLexer().get_tokens(text) if kind is token]


def listed(rule):
    """The words that a rule of the grammar spells out as alternatives."""
    return set(re.search(r"\((\w+(?:\|\w+)+)\)", GRAMMAR["repository"][rule]["match"])[1].split("|"))


def test_the_word_lists_are_the_compilers():
    assert listed("function") == {*FUNCTIONS, *GUARDS, "flat", "grad", "size"}  # those three are forms of their own
    assert listed("reducer") == set(REDUCERS)
    assert listed("type") == set(TYPES)
    assert listed("reserved") | listed("constant") == {*RESERVED, *CONSTANTS}


SPEC = '''\
from physics import lj as pair
const w = [[1, 2], [0x1F, 1e-3]]  # a table
def sq(u) = u * u deriv 2 * u
kernel f(x: bf16[..., N], T: int = 2) -> y: like(x), z: f32:
    """Two lines,
    for t in 0:T."""
    max top := abs(x[..., n])
    for -t in 0:T while top > 1.5j:
        y[..., i] max= softmax[j in 0:ptr[k[i]]](x[..., j], silu(pi)) where i in 0:N if not ~T >> 1 & 1
    z[i] = x̄[pad(i - 1)] \\
        scan i
'''


def test_each_construct_has_its_colour():
    assert set(words_of(SPEC, Keyword) + words_of(SPEC, Keyword.Declaration)) >= set(parser._SOFT_KEYWORDS)
    assert " ".join(words_of(SPEC, Keyword)) == "from import as deriv for in while in where in if not scan"
    assert words_of(SPEC, Keyword.Type) == ["bf16", "int", "like", "f32"]
    assert words_of(SPEC, Name.Function) == ["sq", "f"]
    assert words_of(SPEC, Name.Builtin.Pseudo) == ["max", "softmax"]
    assert words_of(SPEC, Name.Builtin) == ["abs", "silu", "pad"]
    assert words_of(SPEC, Keyword.Constant) == ["..."] * 4 + ["pi"]
    assert words_of(SPEC, Comment.Single) == ["# a table"]
    assert words_of(SPEC, String.Doc) == ['"""Two lines,\n    for t in 0:T."""']
    assert {"0x1F", "1e-3", "1.5j"} < set(words_of(SPEC, Number))
    assert {"max=", ":=", "->"} < set(words_of(SPEC, Operator)) and "x̄" in words_of(SPEC, Name)


def test_each_operator_of_the_grammar_is_one_token():
    operators = set(re.findall(r'"([-+*/%^&|~<>=!:]+)"', re.sub(r"(?m)^(//|[A-Z]).*", "", LARK))) - {":"}
    assert len(operators) > 15
    assert [one for one in operators if words_of(f"a {one} b", Operator) != [one]] == []


@pytest.mark.parametrize(
    "line",
    [
        "for[i] = while[i] * kernel + where - scan * deriv",
        "from[i] = like + import if scan else where",
        "sum[i] = exp[i] + max[i] * real",
        "y = f(a, max=2)",
    ],
)
def test_a_word_is_a_name_where_the_compiler_takes_it_for_one(line):
    assert words_of(line, Name) == [word for word in re.findall("[a-z]+", line) if word not in RESERVED]


def test_the_repositorys_specs_are_lexed_whole():
    texts = [path.read_text(encoding="utf-8") for path in ROOT.glob("[be]*/*.tk")]
    for text in [SPEC, *texts, *(block for page in PAGES for block in blocks(page, "tk"))]:
        assert "".join(word for _, word in TkLexer(stripnl=False).get_tokens(text)) == text
        assert words_of(text, Error) == []


def test_pygments_and_vs_code_find_their_files():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["entry-points"]
    assert EntryPoint("tk", groups["pygments.lexers"]["tk"], "pygments.lexers").load() is TkLexer
    folder = ROOT / "grammars/vscode"
    offered = json.loads((folder / "package.json").read_text())["contributes"]
    [language], [grammar] = offered["languages"], offered["grammars"]
    assert language["extensions"] == [".tk"] and grammar["language"] == language["id"]
    assert json.loads((folder / grammar["path"]).read_text())["scopeName"] == grammar["scopeName"]
    assert json.loads((folder / language["configuration"]).read_text())["comments"] == {"lineComment": "#"}
