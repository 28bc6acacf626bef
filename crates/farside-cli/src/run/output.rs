//! Relays the PEs' output to `oshrun`'s own. The relay has its own thread, so that a slow reader
//! blocks the PEs that print but not the loop that watches the job.

use super::sink::{PROMPT_DELAY, Sink};
use super::tags::{Style, Tagger};
use farside_core::api::say;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::stat::fstat;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// After a successful job, how long processes that the PEs started may take to finish their output.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Relay {
    /// Closing this pipe tells the thread to drain the PEs' pipes and exit.
    stop: PipeWriter,
    done: mpsc::Receiver<bool>,
}

impl Relay {
    /// Starts the thread. `pes` has each PE's standard output and standard error, and `tags` is
    /// `Some` if each line is to start with its PE.
    pub fn start(pes: Vec<[PipeReader; 2]>, tags: Option<Style>) -> io::Result<Self> {
        let (out, err) = (io::stdout(), io::stderr());
        let identity = |fd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        // If standard output and standard error are the same file, as after `2>&1` or on a
        // terminal, they share one sink so that they do not split each other's lines.
        let count = if identity(out.as_fd())? == identity(err.as_fd())? { 1 } else { 2 };
        let sink = |fd: BorrowedFd| {
            Ok(Some(Sink::new(BlockingFile(fd.try_clone_to_owned()?.into()), fd.is_terminal())))
        };
        let sinks = [out.as_fd(), err.as_fd()]
            .into_iter()
            .take(count)
            .map(sink)
            .collect::<io::Result<_>>()?;
        let pipes: Vec<_> = pes.into_iter().flatten().map(Some).collect();
        let (stopped, stop) = io::pipe()?;
        // Unlike `poll`, epoll lists pipes in the order they became ready, so the output of PEs
        // that take turns to print mostly stays in order.
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (stream, pipe) in pipes.iter().flatten().chain([&stopped]).enumerate() {
            epoll.add(pipe, EpollEvent::new(EpollFlags::EPOLLIN, stream as u64))?;
        }
        let tagger =
            |stream: usize| Some(Tagger::new(tags?, stream / 2, ["stdout", "stderr"][stream % 2]));
        let taggers = (0..pipes.len()).map(tagger).collect();
        let streams = Streams { open: pipes.len(), pipes, taggers, sinks, is_complete: true };
        let (report, done) = mpsc::channel();
        std::thread::Builder::new().spawn(move || report.send(streams.relay(epoll, stopped)))?;
        Ok(Self { stop, done })
    }

    /// Writes the remaining output, and calls `kill` to end any processes that the PEs left
    /// running. Returns `false` if output was lost.
    pub fn finish(self, went_well: bool, kill: impl FnOnce()) -> bool {
        let early = self.done.recv_timeout(if went_well { DRAIN_TIMEOUT } else { Duration::ZERO });
        kill();
        drop(self.stop);
        early.or_else(|_| self.done.recv()).unwrap_or(false)
    }
}

/// Stream `2 * pe` is a PE's standard output, and the next is its standard error.
struct Streams {
    pipes: Vec<Option<PipeReader>>,
    taggers: Vec<Option<Tagger>>,
    open: usize,
    /// A sink becomes `None` once a write to it has failed.
    sinks: Vec<Option<Sink<BlockingFile>>>,
    is_complete: bool,
}

impl Streams {
    fn relay(mut self, epoll: Epoll, stopped: PipeReader) -> bool {
        let (mut events, mut buffer) = ([EpollEvent::empty(); 64], vec![0; 64 << 10]);
        let mut is_stopping = false;
        while self.open > 0 {
            let timeout = if is_stopping {
                EpollTimeout::ZERO
            } else if self.sinks.iter().flatten().any(Sink::is_holding) {
                (PROMPT_DELAY.as_millis() as u16 / 2).into()
            } else {
                EpollTimeout::NONE
            };
            let Ok(count) = epoll.wait(&mut events, timeout) else { continue };
            if is_stopping && count == 0 {
                break;
            }
            for stream in events[..count].iter().map(|event| event.data() as usize) {
                match self.pipes.get_mut(stream) {
                    Some(Some(pipe)) => match pipe.read(&mut buffer) {
                        Ok(0) | Err(_) => self.close(stream),
                        Ok(len) => self.feed(stream, &buffer[..len]),
                    },
                    Some(None) => {}
                    None => is_stopping = epoll.delete(&stopped).is_ok(),
                }
            }
            for stream in 0..self.sinks.len() {
                self.on_sink(stream, |sink| sink.tick(Instant::now()));
            }
        }
        for stream in 0..self.pipes.len() {
            self.close(stream);
        }
        self.is_complete
    }

    fn feed(&mut self, stream: usize, bytes: &[u8]) {
        let tagged = self.taggers[stream].as_mut().map(|tagger| tagger.tag(bytes));
        let bytes = tagged.as_deref().unwrap_or(bytes);
        self.on_sink(stream, |sink| sink.feed(stream, bytes, Instant::now()));
    }

    fn close(&mut self, stream: usize) {
        if self.pipes[stream].take().is_some() {
            self.open -= 1;
            self.on_sink(stream, |sink| sink.close(stream));
        }
    }

    /// Runs `action` on the stream's sink. If that fails, every pipe that feeds the sink is closed,
    /// so that a PE that prints gets SIGPIPE.
    fn on_sink(
        &mut self,
        stream: usize,
        action: impl FnOnce(&mut Sink<BlockingFile>) -> io::Result<()>,
    ) {
        let (index, count) = (stream % self.sinks.len(), self.sinks.len());
        let Some(Err(error)) = self.sinks[index].as_mut().map(action) else { return };
        if error.kind() != ErrorKind::BrokenPipe {
            say(format_args!("oshrun: cannot write the job's output: {error}"));
            self.is_complete = false;
        }
        self.sinks[index] = None;
        for stream in (index..self.pipes.len()).step_by(count) {
            self.close(stream);
        }
    }
}

/// A file whose writes block, even if another process that shares it has made it nonblocking.
struct BlockingFile(File);

impl Write for BlockingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    poll(
                        &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    )?;
                }
                result => return result,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
