//! Merging many streams into one without splitting lines.
//!
//! A stream's unfinished line is normally buffered until its newline arrives. If the line is very
//! long, or has been waiting like a prompt, it is written as it is. That stream then *owns* the
//! output: other streams' lines are held back until the line ends.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

/// An unfinished line is written once it is longer than `LONG_LINE` or older than `PROMPT_DELAY`.
const LONG_LINE: usize = 64 << 10;
pub const PROMPT_DELAY: Duration = Duration::from_millis(100);
/// Once this many bytes are buffered, the owner's line is cut short to let the other lines out.
const MAX_BUFFERED: usize = 64 << 20;
/// On a terminal the owner's line is also cut after this time, since a person is waiting for the
/// other lines.
const TERMINAL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Sink<W> {
    out: W,
    is_terminal: bool,
    /// Each stream's unfinished line, and when it began.
    unfinished: BTreeMap<usize, (Instant, Vec<u8>)>,
    /// The stream that owns the output, and since when.
    owner: Option<(usize, Instant)>,
    /// Complete lines that wait for the owner's line to end.
    held: Vec<u8>,
    /// The bytes in `unfinished` and `held`.
    buffered: usize,
    /// Whether the last write left a line open that no stream will end.
    is_dangling: bool,
}

impl<W: Write> Sink<W> {
    pub fn new(out: W, is_terminal: bool) -> Self {
        Self {
            out,
            is_terminal,
            unfinished: BTreeMap::new(),
            owner: None,
            held: Vec::new(),
            buffered: 0,
            is_dangling: false,
        }
    }

    /// Whether it holds anything that [`Self::tick`] may write.
    pub fn is_holding(&self) -> bool {
        self.buffered > 0
    }

    pub fn feed(&mut self, stream: usize, mut bytes: &[u8], now: Instant) -> io::Result<()> {
        if self.is_owner(stream) {
            let Some(end) = bytes.iter().position(|&byte| byte == b'\n') else {
                return self.write(bytes);
            };
            self.write(&bytes[..=end])?;
            self.release_owner(false)?;
            bytes = &bytes[end + 1..];
        }
        let (lines, rest) =
            bytes.split_at(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        if !lines.is_empty() {
            let mut whole = self.take_unfinished(stream);
            whole.extend(lines);
            self.emit(whole)?;
        }
        if !rest.is_empty() {
            self.unfinished.entry(stream).or_insert((now, Vec::new())).1.extend(rest);
            self.buffered += rest.len();
        }
        self.tick(now)
    }

    /// Ends a stream. If its last line has no newline, one is added only when other output follows.
    pub fn close(&mut self, stream: usize) -> io::Result<()> {
        if self.is_owner(stream) {
            return self.release_owner(true);
        }
        let mut last = self.take_unfinished(stream);
        if !last.is_empty() {
            last.extend(self.owner.map(|_| b'\n'));
            self.emit(last)?;
            self.is_dangling = self.owner.is_none();
        }
        Ok(())
    }

    /// Applies the limits on time and memory: cuts the owner's line if it has held others back for
    /// too long, and writes an unfinished line that is due.
    pub fn tick(&mut self, now: Instant) -> io::Result<()> {
        if let Some((_, since)) = self.owner {
            let has_timed_out =
                self.is_terminal && !self.held.is_empty() && now > since + TERMINAL_TIMEOUT;
            if self.buffered <= MAX_BUFFERED && !has_timed_out {
                return Ok(());
            }
            self.release_owner(true)?;
        }
        let is_due = |(since, line): &(Instant, Vec<u8>)| {
            line.len() > LONG_LINE || now >= *since + PROMPT_DELAY
        };
        if let Some((&stream, _)) = self.unfinished.iter().find(|(_, line)| is_due(line)) {
            let line = self.take_unfinished(stream);
            self.write(&line)?;
            self.owner = Some((stream, now));
        }
        Ok(())
    }

    fn is_owner(&self, stream: usize) -> bool {
        self.owner.is_some_and(|(holder, _)| holder == stream)
    }

    fn take_unfinished(&mut self, stream: usize) -> Vec<u8> {
        let line = self.unfinished.remove(&stream).map(|(_, line)| line).unwrap_or_default();
        self.buffered -= line.len();
        line
    }

    fn emit(&mut self, lines: Vec<u8>) -> io::Result<()> {
        if self.owner.is_none() {
            return self.write(&lines);
        }
        self.buffered += lines.len();
        self.held.extend(lines);
        Ok(())
    }

    fn release_owner(&mut self, is_cut: bool) -> io::Result<()> {
        (self.owner, self.is_dangling) = (None, is_cut);
        let held = std::mem::take(&mut self.held);
        self.buffered -= held.len();
        self.write(&held)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if !bytes.is_empty() && std::mem::take(&mut self.is_dangling) {
            self.out.write_all(b"\n")?;
        }
        self.out.write_all(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_fragments_and_pauses_give_whole_lines_in_each_streams_order() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut text = |letter: &str| -> String {
                let mut line =
                    |_| letter.repeat(random.usize(1..[9, 9, 9, 2 * LONG_LINE][seed as usize % 4]));
                (0..8).map(&mut line).collect::<Vec<_>>().join("\n")
            };
            let texts = ["a", "b", "c"].map(&mut text);
            let mut left: Vec<_> = texts.iter().map(|text| text.as_bytes()).enumerate().collect();
            let (mut sink, mut now) = (Sink::new(Vec::new(), false), Instant::now());
            while !left.is_empty() {
                let index = random.usize(..left.len());
                let (stream, rest) = &mut left[index];
                now += PROMPT_DELAY * random.u32(0..2);
                let piece = rest.split_off(..random.usize(1..=rest.len().div_ceil(4))).unwrap();
                sink.feed(*stream, piece, now).unwrap();
                if rest.is_empty() {
                    sink.close(left.remove(index).0).unwrap();
                }
            }
            assert!(!sink.is_holding());
            let merged = String::from_utf8(sink.out).unwrap();
            assert_eq!(merged.lines().count(), 24, "seed {seed}");
            for text in texts {
                assert!(
                    merged.lines().filter(|line| line[..1] == text[..1]).eq(text.lines()),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn a_line_that_never_ends_holds_others_only_up_to_the_limit() {
        let (mut sink, now) = (Sink::new(Vec::new(), false), Instant::now());
        sink.feed(0, b"working", now).unwrap();
        sink.tick(now + PROMPT_DELAY).unwrap();
        sink.feed(1, b"x\n", now).unwrap();
        assert_eq!(sink.out, b"working");
        sink.feed(1, &vec![b'\n'; MAX_BUFFERED], now).unwrap();
        assert!(sink.out.starts_with(b"working\nx\n") && !sink.is_holding());
    }
}
