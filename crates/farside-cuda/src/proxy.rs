//! What the CPU does for the GPU. All of a PE's streams and kernels share one context of the engine.
//!
//! Invariant: on the node an operation is complete when it returns, as the GPU's own are. So the two can be
//! ordered by waiting for the agent alone.

use crate::location::Location;
use crate::staging;
use farside_core::api::{
    self, Access, Atomic, Bytes, Change, Engine, Error, Get, Line, LoadInto, Put, Read, Result,
    Route, Routed, Stream, Topic, Write,
};

pub struct Proxy {
    stream: Option<Stream>,
    /// The way to other nodes' device heaps, if there are any.
    line: Option<Line>,
}

/// # Safety
/// The CPU may reach these bytes so.
unsafe fn at<'a, A: Access>(address: usize, len: usize) -> Bytes<'a, A> {
    // SAFETY: the caller's promise.
    unsafe { Bytes::new(std::ptr::with_exposed_provenance(address), len) }
}

impl Proxy {
    pub fn new(engine: &Engine, has_arena: bool) -> Self {
        Self {
            stream: engine.world.new_stream(),
            line: has_arena.then(|| engine.world.new_line(Topic::Devices)).flatten(),
        }
    }

    fn route(&self) -> Route<'_> {
        Route(self.stream.as_ref())
    }

    fn line(&self) -> &Line {
        self.line.as_ref().expect("another node has a device heap")
    }

    /// Copies between two places, of which one is the host's and neither is this node's device memory.
    ///
    /// # Safety
    /// Each has `len` bytes.
    pub unsafe fn copy(&self, to: Location, from: Location, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match (to, from) {
                (Location::Host { address, .. }, from) => match (at::<Write>(address, len), from) {
                    (dest, Location::Host { address, .. }) => {
                        dest.copy_from(at::<Read>(address, len))
                    }
                    (dest, Location::OffNode(pe, offset)) => {
                        Get(dest).send(self.route().off_node(offset, pe))
                    }
                    (dest, Location::OffNodeDevice(pe, offset)) => {
                        staging::get(self.line(), (pe, offset), dest)
                    }
                    (_, Location::Device(_)) => unreachable!("the GPU copies its own memory"),
                },
                (Location::OffNode(pe, offset), Location::Host { address, .. }) => {
                    Put(at(address, len)).send(self.route().off_node(offset, pe))
                }
                (Location::OffNodeDevice(pe, offset), Location::Host { address, .. }) => {
                    staging::put(self.line(), (pe, offset), at(address, len))
                }
                _ => unreachable!("one side is the host's"),
            }
        }
    }

    /// Does an atomic on an aligned word of `len` bytes, or with none, reads it. What it held goes to `old`.
    ///
    /// # Safety
    /// `word` has those bytes, and `old` is as long.
    pub unsafe fn atomic(
        &self,
        (word, len): (Location, usize),
        atomic: Option<Atomic>,
        old: Option<Bytes<Write>>,
    ) -> Result<()> {
        match (word, atomic, old) {
            // SAFETY: the caller's promise.
            (Location::Host { address, .. }, Some(atomic), _) => atomic.apply(unsafe { at(address, len) }, old),
            // SAFETY: as above. A copy of one word is one access.
            (Location::Host { address, .. }, None, Some(old)) => old.copy_from(unsafe { at::<Read>(address, len) }),
            (Location::OffNode(pe, offset), Some(atomic), _) => Change { atomic, len, old }.send(self.route().off_node(offset, pe)),
            (Location::OffNode(pe, offset), None, Some(old)) => LoadInto(old).send(self.route().off_node(offset, pe)),
            _ => return Err(Error::Gpu("atomics and signals cannot reach that PE's device memory; put the word in the symmetric heap".into())),
        }
        Ok(())
    }

    /// Orders the earlier writes to the PE of `word` before a change of it.
    pub fn order_before(&self, word: Location) {
        api::order_writes();
        if let Location::OffNode(pe, _) = word {
            self.line.iter().for_each(|line| line.quiet_on(&|other| other == pe));
            self.route().fence();
        }
    }

    /// Orders the earlier writes to each PE before the later ones.
    pub fn fence(&self) {
        // Nothing less orders the stream and the line.
        if self.line.is_some() { self.quiet() } else { self.route().fence() }
    }

    pub fn quiet(&self) {
        self.line.iter().for_each(|line| line.quiet_on(&|_| true));
        self.route().quiet();
    }

    /// Sends what is waiting for a fuller batch.
    pub fn flush(&self) {
        self.stream.iter().for_each(|stream| stream.flush());
    }
}
