"""Each case is run as a notebook's cell is: it has no file, and defines `reward`."""

import sys
import types
from pathlib import Path

import pytest

from chatflow.job.live_code import WHOLE, describe

IMPORTS = (
    "import collections, dataclasses, enum, functools, itertools, logging, os, re, threading, types\n"
    "import numpy as np, pydantic, requests, torch\nimport chatflow as cf\n"
)


@pytest.fixture
def cell(monkeypatch):
    def run(source, **given):
        module = types.ModuleType("cell")
        monkeypatch.setitem(sys.modules, "cell", module)
        vars(module).update(given)
        exec(IMPORTS, vars(module))
        exec(source, vars(module))
        return module.reward

    return run


# Each source is run with 1 and with 2 for `@@`.
EDITS = {
    "the code of reward": "def reward(x): return @@",
    "the code of <lambda>": "reward = lambda x: [y * @@ for y in x]",
    "the code of helper": "def helper(): return @@\ndef reward(x): return helper()",
    "the code of cached": "@functools.lru_cache\ndef cached(): return @@\ndef reward(x): return cached()",
    "the code of entry": "def entry(): return @@\nTABLE = {'a': [entry]}\ndef reward(x): return TABLE['a'][0]()",
    "the code of Game.step": "class Game(cf.Env):\n def step(self, text): return @@\nclass reward(Game): pass",
    "the code of C.size": "class C:\n @property\n def size(self): return @@\nreward = C()",
    "the value of LIMIT": "LIMIT = @@\n@cf.op(scope='row')\ndef reward(x): return sum(LIMIT for _ in x)",
    "the value of WORDS": "WORDS = {'a', 'b@@'}\ndef reward(x): return x in WORDS",
    "the value of ORDER": "ORDER = ['a', 'b'][::3 - 2 * @@]\ndef reward(x): return ORDER.index(x)",
    "the value of PATTERN": "PATTERN = re.compile('@@')\ndef reward(x): return PATTERN.match(x)",
    "the value of FIND": "FIND = re.compile('@@').search\ndef reward(x): return FIND(x)",
    "the value of ARRAY": "ARRAY = np.zeros(9999); ARRAY[5000] = @@\ndef reward(x): return np.add(ARRAY, 1)",
    "the value of TENSOR": "TENSOR = torch.tensor(@@.0).bfloat16()\ndef reward(x): return TENSOR",
    "the value of MIXED": "MIXED = {'n': 0, 'w': @@}\ndef reward(x):\n MIXED['n'] += 1\n return MIXED['w']",
    "the value of GOT": "GOT = {'a1': @@}\ndef reward(x): return GOT.get('a' + x), GOT.get('b')",
    "the value of ROWS": "ROWS = [{'key': 'http://a/@@'}] * 101\ndef reward(x): return ROWS",
    "the value of SECRET": "SECRET = ['cat', 'dog'][@@ - 1]\ndef reward(x): return x == SECRET",
    "the value of MODE": "class M(enum.Enum):\n A = 1\n B = 2\nMODE = M(@@)\ndef reward(x): return MODE",
    "the default of scale in reward": "def reward(x, *, scale=@@): return scale",
    "the value of k in make.<locals>.inner": "def make(k):\n def inner(x): return k\n return inner\nreward = make(@@)",
    "the value of S": "S = types.SimpleNamespace(w=@@)\ndef reward(x): return S.w",
    "the value of D.w": "@dataclasses.dataclass(slots=True)\nclass D: w: int\nd = D(@@)\ndef reward(x): return d.w",
    "the value of p": "class P(pydantic.BaseModel): w: int\np = P(w=@@)\ndef reward(x): return p.w",
    "the value of R.w": "class R:\n def __init__(self, w): self.w = w\n def f(self): return self.w\nreward = R(@@).f",
    WHOLE: "def f(x, w): return w\nreward = functools.partial(f, w=@@)",
}


@pytest.mark.parametrize("part", EDITS)
def test_an_edit_changes_the_digest_and_is_named(cell, part):
    first, again, edited = (describe(cell(EDITS[part].replace("@@", value))) for value in "112")
    assert first == again
    assert first[WHOLE] != edited[WHOLE] and first[part] != edited[part]


STATE = {
    "counter": "n = 0\ndef reward(x):\n global n\n n += 1",
    "lazy": "model = None\ndef load():\n global model\n model = [1]\ndef reward(x): return model or load()",
    "cache": "CACHE = {}\ndef reward(x):\n CACHE[x] = 1",
    "log": "SEEN = {'all': []}\ndef reward(x): SEEN['all'].append(x)",
    "cell": "CALLS = [0]\ndef reward(x): CALLS[0] += 1",
    "counts": "C = collections.Counter()\ndef reward(x): C['a'] += 1",
    "iterator": "IDS = itertools.count()\ndef reward(x): return next(IDS)",
    "lru": "@functools.cache\ndef reward(x): return x",
    "default": "def reward(x, memo={}): memo.setdefault(x, 1)",
    "nonlocal": "def make():\n n = 0\n def f(x):\n  nonlocal n\n  n += 1\n return f\nreward = make()",
    "attribute": "def reward(x): reward.calls += 1\nreward.calls = 0",
    "namespace": "S = types.SimpleNamespace(n=0)\ndef reward(x): S.n += 1",
    "instance": "class R:\n def __init__(s): s.seen = []\n def __call__(s, x): s.seen.append(x); s.x = x\nreward = R()",
    "class": "class reward:\n made = 0\n def __init__(self, x): type(self).made += 1",
    "property": "class R:\n @functools.cached_property\n def t(s): return 1\n def f(s, x): s.t\nreward = R().f",
}


@pytest.mark.parametrize("kind", STATE)
def test_what_the_code_itself_changes_does_not_count(cell, kind):
    reward = cell(STATE[kind])
    before = describe(reward)
    reward("a")
    assert describe(reward) == before


INCIDENTAL = {
    "docstring": "def reward(x):\n '''Doc @@.'''\n return x",
    "unread": "OTHER = @@\ndef reward(x): return x",
    "other keys": "C = {'w': 1, 'steps': @@}\ndef reward(x): return C['w'], C.get('v', 0)",
    "other arguments": "args = types.SimpleNamespace(w=1, steps=@@)\ndef reward(x): return args.w",
    "client": "C = requests.Session(); C.headers['a'] = '@@'\ndef reward(x): return C.get(x)",
    "objects": "L = [threading.Lock(), object(), logging.getLogger('@@')]\ndef reward(x): return L",
    "thread": "class T(threading.Thread): pass\nt = T()\ndef reward(x): return t",
    "set order": "S = set([0, 8][::3 - 2 * @@]); D = dict.fromkeys(S)\ndef reward(x): return S, D",
    "key": "API_KEY = 'hunter@@'\ndef reward(x): return API_KEY",
    "header": "H = {'Authorization': 'Bearer abc@@'}\ndef reward(x): return H",
    "server": "URL = 'http://judge-@@:8000/score'\ndef reward(x): return URL",
    "cycle": "A = []; A.append(A)\ndef reward(x): return A, reward",
}


@pytest.mark.parametrize("kind", INCIDENTAL)
def test_what_does_not_decide_the_result_does_not_count(cell, kind):
    first, second = (describe(cell(INCIDENTAL[kind].replace("@@", value))) for value in "12")
    assert first == second


def test_values_from_the_clock_or_from_a_sets_order_are_known_by_their_source(cell):
    source = (
        "import time, uuid\nSTART = time.time()\nNAME = f'run-{uuid.uuid4()}'\nLOG = NAME + '.log'\n"
        "WORDS = list(set(GIVEN))\ndef reward(x): return START, LOG, WORDS"
    )
    first, reordered, other = (describe(cell(source, _ih=[source], GIVEN=given)) for given in ([0, 8], [8, 0], [0, 9]))
    assert first == reordered != other


OF_THE_MOMENT = {
    "attribute": "class R:\n def __init__(self):\n  self.id = uuid.uuid4().hex; self.log = self.id + '.log'\n"
    "  self.w = @@\nreward = R()",
    "field": "@dataclasses.dataclass\nclass R:\n w: int\n"
    " at: int = dataclasses.field(default_factory=time.time_ns)\nreward = R(@@)",
    "closure": "def make(w):\n start = time.time_ns()\n return lambda x: (start, w)\nreward = make(@@)",
    "tuple": "try: import no_such\nexcept ImportError: AT, W = time.time_ns(), @@\ndef reward(x): return AT, W",
    "argument": "W = @@\nS = dict(w=W, at=time.time_ns())\ndef reward(x): return S",
    "class": "class R:\n def __init__(s, at): s.at = at\n def f(s): return @@\nr = R(time.time_ns())\n"
    "def reward(x): return r.f()",
}


@pytest.mark.parametrize("kind", OF_THE_MOMENT)
def test_beside_a_value_from_the_clock_an_edit_still_counts(cell, kind):
    sources = ("import time, uuid\n" + OF_THE_MOMENT[kind].replace("@@", value) for value in "112")
    first, again, edited = (describe(cell(source, _ih=[source]))[WHOLE] for source in sources)
    assert first == again != edited


def test_a_value_from_the_clock_may_be_imported(cell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "clock.py").write_text("import time\nSTART = time.time_ns()")
    source, digests = "from clock import START as AT\ndef reward(x): return AT", []
    for _ in range(2):
        digests.append(describe(cell(source, _ih=[source])))
        del sys.modules["clock"]
    assert digests[0] == digests[1]


def test_a_tools_docstring_counts_because_the_model_reads_it(cell):
    source = "def tool(x: int):\n '''Adds @@.'''\nclass reward(cf.Env):\n tools = [tool]"
    first, second = (describe(cell(source.replace("@@", value)), docstrings=True) for value in "12")
    assert first["the code of tool"] != second["the code of tool"]


@pytest.mark.parametrize("source", ["import aid\ndef reward(x): return aid.W", "def reward(x):\n from aid import W"])
def test_another_module_of_the_users_counts(cell, tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for text in ("W = 1", "W = 1  # the same", "W = 22"):
        (tmp_path / "aid.py").write_text(text)
        digests.append(describe(cell(source))[WHOLE])
        sys.modules.pop("aid", None)
    assert digests[0] == digests[1] != digests[2]


def test_the_codes_folder_may_be_renamed(cell):
    def described(folder):
        source = "def reward(x, root=ROOT, text=str(ROOT)): return root"
        return describe(cell(compile(source, f"/{folder}/src/train.py", "exec"), ROOT=Path("/", folder)))

    assert described("project") == described("renamed")
