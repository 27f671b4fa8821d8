//! What is wrong with a policy, where, and how to mend it.

use std::fmt;
use std::ops::Range;

use codespan_reporting::diagnostic::{Diagnostic, Label};
use codespan_reporting::{files, term};

use super::text::{BOM, printable, quoted, series, shortened};

/// What is wrong with one value, wherever it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    message: String,
    remedy: String,
    part: Option<Range<usize>>,
}

impl Mistake {
    pub fn new(message: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        let (message, remedy) = (printable(message.as_ref()), printable(remedy.as_ref()));
        Self { message, remedy, part: None }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn remedy(&self) -> &str {
        &self.remedy
    }

    /// `word` is none of `valid`: the remedy is the nearest of them, or all of them if none is near.
    pub(super) fn unknown<'a>(
        what: &str,
        word: &str,
        valid: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let valid: Vec<_> = valid.into_iter().collect();
        let typed = shortened(word, 64).to_lowercase();
        let likeness = |name: &str| {
            let edits = strsim::normalized_damerau_levenshtein(&typed, name);
            edits.midpoint(strsim::jaro_winkler(&typed, name))
        };
        let nearest = valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let remedy = match nearest {
            Some(name) if likeness(name) > 0.6 => format!("did you mean \"{name}\"?"),
            _ => format!("write {}", series(valid.into_iter().map(quoted), "or")),
        };
        Self::new(format!("unknown {what} {}", quoted(word)), remedy)
    }

    pub(super) fn unsupported(what: &str, remedy: &str) -> Self {
        Self::new(format!("{what} is not supported by this version of limiter"), remedy)
    }

    /// Narrows the blame to these bytes of the value.
    pub(super) fn about(self, part: Range<usize>) -> Self {
        Self { part: Some(part), ..self }
    }

    pub(super) fn part(&self) -> Option<Range<usize>> {
        self.part.clone()
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.message, self.remedy)
    }
}

impl std::error::Error for Mistake {}

/// A mistake at its place in a file. It displays as a whole diagnostic, less the word "error".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Located>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Located {
    file: String,
    mistake: Mistake,
    excerpt: Option<Excerpt>,
}

impl Error {
    /// Blames the whole of `line`, counted from 1.
    pub fn at(
        file_name: &str,
        text: &str,
        line: usize,
        message: impl AsRef<str>,
        remedy: impl AsRef<str>,
    ) -> Self {
        let source = Source { name: file_name, text: text.trim_start_matches(BOM) };
        source.blame_line(line, Mistake::new(message, remedy))
    }

    /// Blames a file as a whole.
    pub(super) fn in_file(file_name: &str, mistake: Mistake) -> Self {
        Self(Box::new(Located { file: printable(file_name), mistake, excerpt: None }))
    }

    /// For a line that may hold a secret.
    pub(super) fn without_excerpt(self) -> Self {
        let line = self.line().map(|line| format!(":{line}")).unwrap_or_default();
        Self::in_file(&format!("{}{line}", self.file()), self.0.mistake)
    }

    /// The policy, or the list file if the mistake is in one.
    pub fn file(&self) -> &str {
        &self.0.file
    }

    /// None when the file as a whole is at fault.
    pub fn line(&self) -> Option<usize> {
        self.0.excerpt.as_ref().map(|excerpt| excerpt.line)
    }

    pub fn message(&self) -> &str {
        self.0.mistake.message()
    }

    pub fn remedy(&self) -> &str {
        self.0.mistake.remedy()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(excerpt) = &self.0.excerpt else {
            return write!(f, "{}: {}", self.file(), self.0.mistake);
        };
        let label = Label::primary(self.file(), excerpt.blamed.clone()).with_message(self.remedy());
        let diagnostic = Diagnostic::error().with_message(self.message()).with_label(label);
        let rendered = term::emit_into_string(&term::Config::default(), excerpt, &diagnostic)
            .map_err(|_| fmt::Error)?;
        f.write_str(rendered.strip_prefix("error: ").unwrap_or(&rendered).trim_end())
    }
}

impl std::error::Error for Error {}

/// A file's name and text.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

impl Source<'_> {
    pub fn line_of(self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    pub fn blame(self, span: Range<usize>, mistake: Mistake) -> Error {
        let mut error = Error::in_file(self.name, mistake);
        error.0.excerpt = Some(Excerpt::new(self, span));
        error
    }

    pub fn blame_line(self, line: usize, mistake: Mistake) -> Error {
        let before = self.text.split_inclusive('\n').take(line.saturating_sub(1));
        self.blame(before.map(str::len).sum()..self.text.len(), mistake)
    }
}

/// The line at fault, made printable and cut down to what surrounds the fault.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Excerpt {
    line: usize,
    column: usize,
    shown: String,
    blamed: Range<usize>,
}

impl Excerpt {
    /// Characters kept of the blamed text, and on either side of it.
    const REACH: usize = 60;

    fn new(source: Source<'_>, span: Range<usize>) -> Self {
        let start = source.text.floor_char_boundary(span.start);
        let (before, rest) = source.text.split_at(start);
        let before = before.rsplit('\n').next().unwrap_or_default();
        let rest = rest.lines().next().unwrap_or_default();
        let (blamed, after) = rest.split_at(rest.floor_char_boundary(span.len()));

        let show = |text: &str| printable(&text.replace('\t', " "));
        let mut shown = match before.char_indices().nth_back(Self::REACH) {
            Some((cut @ 1.., _)) => format!("…{}", show(&before[cut..])),
            _ => show(before),
        };
        let blame_starts = shown.len();
        shown += &show(&shortened(blamed, Self::REACH));
        let blamed = blame_starts..shown.len();
        shown += &show(&shortened(after, Self::REACH));
        Self { line: source.line_of(start), column: before.chars().count() + 1, shown, blamed }
    }
}

/// To the renderer, an excerpt is a file of one line that reports its true position.
impl<'a> files::Files<'a> for Excerpt {
    type FileId = &'a str;
    type Name = &'a str;
    type Source = &'a str;

    fn name(&'a self, name: &'a str) -> Result<&'a str, files::Error> {
        Ok(name)
    }

    fn source(&'a self, _: &'a str) -> Result<&'a str, files::Error> {
        Ok(&self.shown)
    }

    fn line_index(&'a self, _: &'a str, _: usize) -> Result<usize, files::Error> {
        Ok(0)
    }

    fn line_range(&'a self, _: &'a str, _: usize) -> Result<Range<usize>, files::Error> {
        Ok(0..self.shown.len())
    }

    fn line_number(&'a self, _: &'a str, _: usize) -> Result<usize, files::Error> {
        Ok(self.line)
    }

    fn column_number(&'a self, _: &'a str, _: usize, _: usize) -> Result<usize, files::Error> {
        Ok(self.column)
    }
}
