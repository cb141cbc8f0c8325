"""Whether a reply is quoting at the point that it has reached, since a quoted call is an example and must not run."""

_CLOSERS = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019", "\u00ab": "\u00bb", "\u300c": "\u300d"}
_BEFORE_A_QUOTATION = " \t\n([{,:=*"  # elsewhere, a straight quote is an apostrophe or stands for inches
_FENCE_LENGTH, _CODE_INDENT = 3, 4


class Quoting:
    """Follows Markdown's code fences, code spans and block quotes, and quotation marks."""

    def __init__(self) -> None:
        self._fence = ""  # the run of backticks or tildes that opened the current code fence
        self._closer = ""  # what ends the current quotation or code span
        self._has_just_opened = False
        self._run, self._run_length, self._run_begins_line = "", 0, False  # of the backticks or tildes just read
        self._previous, self._indent, self._line_is_blank = "\n", 0, True
        self._line_is_quoted = self._paragraph_is_quoted = False

    @property
    def is_certain(self) -> bool:
        return bool(self._fence) or self._line_is_quoted or self._has_just_opened

    @property
    def is_possible(self) -> bool:
        """Whether something is open that may be a quotation, or may be a stray mark."""
        is_code = self._line_is_blank and self._indent >= _CODE_INDENT
        return self.is_certain or bool(self._closer) or self._paragraph_is_quoted or is_code

    def feed(self, text: str) -> None:
        for character in text:
            if character != self._run:
                self.end_run(at_line_end=character == "\n")
            self._has_just_opened = False
            if character in "`~":
                self._run_begins_line = self._run_begins_line if self._run else self._line_is_blank
                self._run, self._run_length = character, self._run_length + 1
            elif character == "\n":
                self._end_line()
            elif not self._fence:
                self._read(character)
            if not character.isspace():
                self._line_is_blank = False
            self._previous = character

    def end_run(self, at_line_end: bool = False) -> None:
        """Take note that what follows is neither a backtick nor a tilde."""
        if not (run := self._run * self._run_length):
            return
        self._run, self._run_length = "", 0
        if self._fence:
            if run.startswith(self._fence) and (self._run_begins_line or at_line_end):
                self._fence = ""
        elif run == self._closer:
            self._closer = ""
        elif self._run_begins_line and len(run) >= _FENCE_LENGTH:
            self._fence, self._closer = run, ""
        elif run[0] == "`" and not self._closer:
            self._closer, self._has_just_opened = run, True

    def _read(self, character: str) -> None:
        if self._line_is_blank and character in " \t":
            self._indent += 1 if character == " " else _CODE_INDENT
        elif self._line_is_blank and character == ">":
            self._line_is_quoted = self._paragraph_is_quoted = True
        elif character == self._closer:
            self._closer = ""
        elif character in _CLOSERS and not self._closer:
            self._has_just_opened = not character.isascii() or self._previous in _BEFORE_A_QUOTATION
            self._closer = _CLOSERS[character] if self._has_just_opened else ""

    def _end_line(self) -> None:
        if self._line_is_blank:  # a paragraph ends, and with it all but a fence that began in the middle of a line
            self._paragraph_is_quoted = False
            self._closer = self._closer if len(self._closer) >= _FENCE_LENGTH else ""
        self._indent, self._line_is_blank, self._line_is_quoted = 0, True, False
