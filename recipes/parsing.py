"""Parse a rule file. Every error that can be detected without a model is raised here, by line."""

from difflib import get_close_matches
from pathlib import Path

from finecut.formats.errors import FinecutError
from finecut.formats.io.paths import expand_path
from finecut.formats.support.bounded_regex import BoundedPattern
from finecut.recipes.net import ALWAYS, Gate, GateNetwork, Signal
from finecut.recipes.rules import (
    Action,
    AddAction,
    BanAction,
    ExactInput,
    InsertAction,
    LoopGuard,
    OutAction,
    PhraseAction,
    Probe,
    PromptCondition,
    Rules,
    build_line_error,
    list_signals,
)
from finecut.recipes.scanning import COLON, RuleSyntaxError, Scanner

MAX_LINES = MAX_ACTIONS = 10_000
MAX_TOTAL_PATTERN_SIZE = 200_000
MAX_GATE_LAYER = 32
MIN_LOOP_WINDOW = 64
_LINE_KEYWORDS = "probe, in, h1, h2, out, insert, ban, add, phrase or loopguard"
_INPUT_FORMS = 'thinking, after "TEXT", text /PATTERN/, next /PATTERN/ or prompt FILE LAYER'

type _Definition = Probe | PromptCondition | ExactInput | Gate


def parse_rules(source: str, path: Path) -> Rules:
    """Parse the text of a rule file. File names in it are relative to the directory of `path`."""
    lines = source.split("\n")
    if len(lines) > MAX_LINES:
        raise FinecutError(f"{path} has more than {MAX_LINES:,} lines. Is it a rule file?")
    parser, pattern_budget = _RuleParser(path), MAX_TOTAL_PATTERN_SIZE
    try:
        for parser.line, text in enumerate(lines, start=1):
            scanner = Scanner(text, f"Line {parser.line} of {path}", pattern_budget)
            if not scanner.at_end:
                parser.parse_line(scanner)
                pattern_budget = scanner.pattern_budget
        parser.check_references()
        parser.check_insertions()
    except RuleSyntaxError as error:
        raise build_line_error(path, parser.line, error) from None
    if not parser.actions:
        raise FinecutError(
            f"{path} has no action. Add an out, insert, ban, add, phrase or loopguard line."
        )
    return Rules(
        path,
        source,
        GateNetwork(parser.select_definitions(Gate).values()),
        tuple(parser.actions),
        exact_inputs=parser.select_definitions(ExactInput),
        probes=parser.select_definitions(Probe),
        conditions=parser.select_definitions(PromptCondition),
    )


class _RuleParser:
    def __init__(self, path: Path) -> None:
        self.line = 0
        """The number of the line that is being parsed or checked."""
        self.actions: list[Action] = []
        self._directory = path.parent
        self._definitions: dict[str, _Definition] = {}
        self._definition_lines: dict[str, int] = {}

    def parse_line(self, scanner: Scanner) -> None:
        if scanner.accept_keyword("probe"):
            name = self._parse_new_name(scanner)
            self._definitions[name] = self._parse_probe(scanner)
        elif scanner.accept_keyword("in"):
            name = self._parse_new_name(scanner)
            self._definitions[name] = self._parse_input(scanner)
        elif layer_keyword := scanner.accept(r"h[0-9]{1,9}\b"):
            name = self._parse_new_name(scanner)
            self._definitions[name] = _parse_gate(scanner, name, int(layer_keyword[1:]))
        else:
            self.actions += self._parse_actions(scanner)
            if len(self.actions) > MAX_ACTIONS:
                raise RuleSyntaxError(
                    f"there are more than {MAX_ACTIONS:,} actions. Use ban /PATTERN/."
                )
        if not scanner.at_end:
            raise scanner.build_expected_error("the end of the line")

    def select_definitions[Selected](self, definition_type: type[Selected]) -> dict[str, Selected]:
        return {
            name: definition
            for name, definition in self._definitions.items()
            if isinstance(definition, definition_type)
        }

    def check_references(self) -> None:
        """Check that every name is defined, and that no gate uses its own or a higher layer."""
        for gate in self.select_definitions(Gate).values():
            self.line = self._definition_lines[gate.name]
            for signal in gate.signals:
                operand = self._resolve_signal(signal)
                if isinstance(operand, Gate) and operand.layer >= gate.layer:
                    raise RuleSyntaxError(
                        f"a gate in h{gate.layer} can only use inputs and gates in lower layers, "
                        f"but '{operand.name}' is in h{operand.layer}. Move one of the two."
                    )
        for action in self.actions:
            self.line = action.line
            for signal in list_signals(action):
                self._resolve_signal(signal)

    def check_insertions(self) -> None:
        """Check that no inserted text contains an unconditionally banned phrase."""
        phrases = [
            action
            for action in self.actions
            if isinstance(action, PhraseAction) and action.signal == ALWAYS
        ]
        for insert in (action for action in self.actions if isinstance(action, InsertAction)):
            self.line = insert.line
            if conflict := next((phrase for phrase in phrases if phrase.text in insert.text), None):
                raise RuleSyntaxError(
                    f"the inserted text contains a phrase that line {conflict.line} bans. "
                    "Remove one of the two."
                )

    def _resolve_signal(self, signal: Signal) -> _Definition | None:
        if signal.name not in self._definitions and signal.name != ALWAYS.name:
            similar = get_close_matches(signal.name.lower(), self._definitions, n=1)
            hint = f"Did you mean '{similar[0]}'?" if similar else "Define it with probe, in or h1."
            raise RuleSyntaxError(f"'{signal.name}' is not defined. {hint}")
        return self._definitions.get(signal.name)

    def _parse_new_name(self, scanner: Scanner) -> str:
        name = scanner.read_name()
        if name == ALWAYS.name:
            raise RuleSyntaxError(f"'{name}' is built in. Choose another name.")
        if (first_line := self._definition_lines.setdefault(name, self.line)) != self.line:
            raise RuleSyntaxError(f"'{name}' is already defined on line {first_line}. Rename one.")
        scanner.expect_colon()
        return name

    def _parse_path_and_layer(self, scanner: Scanner) -> tuple[Path, int]:
        path = self._directory / expand_path(scanner.read_file_name())
        return path, scanner.read_integer("a layer index")

    def _parse_probe(self, scanner: Scanner) -> Probe:
        after = scanner.read_pattern(reverse=True) if scanner.accept_keyword("after") else None
        before = scanner.read_pattern() if scanner.accept_keyword("before") else None
        if after is None and before is None:
            raise scanner.build_expected_error("after /PATTERN/, before /PATTERN/ or both")
        return Probe(self.line, after, before)

    def _parse_input(self, scanner: Scanner) -> PromptCondition | ExactInput:
        if scanner.accept_keyword("prompt"):
            return PromptCondition(self.line, *self._parse_path_and_layer(scanner))
        if scanner.accept_keyword("thinking"):
            return ExactInput(self.line, "thinking")
        if scanner.accept_keyword("text"):
            return ExactInput(self.line, "text", scanner.read_pattern(reverse=True))
        if scanner.accept_keyword("next"):
            return ExactInput(self.line, "next", scanner.read_pattern())
        if not scanner.accept_keyword("after"):
            raise scanner.build_expected_error(_INPUT_FORMS)
        if scanner.peek("/"):
            raise RuleSyntaxError(
                "'after' takes a \"TEXT\" here. For a pattern, write text /PATTERN/."
            )
        return ExactInput(self.line, "after", scanner.read_literal_pattern())

    def _parse_actions(self, scanner: Scanner) -> list[Action]:
        if scanner.accept_keyword("out"):
            text = scanner.read_text()
            scanner.expect_colon()
            return [OutAction(self.line, text, scanner.read_terms())]
        if scanner.accept_keyword("insert"):
            text = scanner.read_text()
            scanner.expect_colon()
            return [InsertAction(self.line, text, scanner.read_signal())]
        if scanner.accept_keyword("add"):
            path, layer = self._parse_path_and_layer(scanner)
            scanner.expect_colon()
            return [AddAction(self.line, path, layer, scanner.read_terms())]
        if scanner.accept_keyword("ban"):
            return self._parse_bans(scanner)
        if scanner.accept_keyword("phrase"):
            scanner.expect_colon()
            texts = [scanner.read_text()]
            while not (scanner.at_end or scanner.peek(COLON)):
                texts.append(scanner.read_text())
            signal = scanner.read_optional_signal()
            return [PhraseAction(self.line, text, signal) for text in texts]
        if scanner.accept_keyword("loopguard"):
            return [self._parse_loop_guard(scanner)]
        raise scanner.build_expected_error(_LINE_KEYWORDS)

    def _parse_bans(self, scanner: Scanner) -> list[Action]:
        items: list[tuple[tuple[str, ...], BoundedPattern | None]] = []
        while not items or not (scanner.at_end or scanner.peek(COLON)):
            if scanner.peek("/"):
                items.append(((), scanner.read_pattern()))
            elif scanner.peek('"'):
                items.append(((scanner.read_text(),), None))
            else:
                word = scanner.read_text("a token")
                items.append(((word, f" {word}"), None))
        signal = scanner.read_optional_signal()
        return [BanAction(self.line, variants, pattern, signal) for variants, pattern in items]

    def _parse_loop_guard(self, scanner: Scanner) -> LoopGuard:
        scanner.expect_colon()
        window = scanner.read_integer("a window size in tokens")
        if window < MIN_LOOP_WINDOW:
            raise RuleSyntaxError(
                f"the window must be at least {MIN_LOOP_WINDOW} tokens to contain a loop, "
                f"got {window}."
            )
        if any(isinstance(action, LoopGuard) for action in self.actions):
            raise RuleSyntaxError("there is already a loopguard. Remove one.")
        return LoopGuard(self.line, window)


def _parse_gate(scanner: Scanner, name: str, layer: int) -> Gate:
    if not 1 <= layer <= MAX_GATE_LAYER:
        raise RuleSyntaxError(f"there is no layer h{layer}. Use h1 to h{MAX_GATE_LAYER}.")
    operator = scanner.accept(r"(all|any)\s*\(")
    operands = [scanner.read_signal()]
    if operator:
        while scanner.accept(","):
            operands.append(scanner.read_signal())
    if scanner.peek(r"\("):
        raise RuleSyntaxError(
            "all(...) and any(...) cannot be nested. Define each gate on its own line."
        )
    if operator:
        scanner.expect(r"\)", "a comma or a closing parenthesis")
    is_conjunction = bool(operator and operator.lower().startswith("all"))
    return Gate(name, layer, tuple(operands), len(operands) if is_conjunction else 1)
