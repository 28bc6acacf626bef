//! Inspecting how the ranks of a window synchronise.

use super::{ByteId, Inspector};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::protocol::NetworkStream;
use crate::transport::shm::Signal;

impl Inspector {
    /// Traces a transfer to `pe` (from `pe`, if `is_fetch`) that the current call makes without a
    /// stream.
    pub fn trace_transfer(&self, pe: Pe, bytes: usize, is_fetch: bool) {
        if let Some(tracer) = &self.tracer {
            tracer.moved(pe, bytes, is_fetch);
        }
    }

    /// Notes that the current call is about to add 1 to a control word of `pe`, on the stream `network` if that PE is on another node.
    /// `name` is a unique stand-in for the word's offset.
    pub fn before_signal(&self, (pe, name): (Pe, Offset), network: Option<&NetworkStream>) {
        if let Some(tracer) = &self.tracer {
            tracer.wrote(pe, name, 8, Some(Signal::Add(1).into()));
        }
        if let Some(checker) = &self.checker {
            checker.before_signal((pe, ByteId::of_control_word(name)), network);
        }
    }

    /// Notes that the current call has read a control word of this PE. If the call has waited for a threshold, the word
    /// exceeded that by `surplus`.
    pub fn saw_signal(&self, name: Offset, surplus: Option<u64>) {
        if let Some((tracer, surplus)) = self.tracer.as_ref().zip(surplus) {
            tracer.saw(0, self.locality.me(), name, 8);
            tracer.passed_threshold(surplus);
        }
        if let Some(checker) = &self.checker {
            checker.saw(self.locality.me(), ByteId::of_control_word(name), 8);
        }
    }

    /// Traces that the current call is a collective call outside any team. All members pass the
    /// same `key`.
    pub fn trace_collective(&self, key: u64) {
        if let Some(tracer) = &self.tracer {
            tracer.joined_collective(key);
        }
    }
}
