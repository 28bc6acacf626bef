//! Transfers, and the counters that they may notify. A transfer no longer uses its buffers once it
//! has returned.

use super::handle::{Window, displacement};
use super::operator::{Element, Operator, accumulate_op};
use crate::error::Result;
use crate::number::AtomicInteger;
use bytemuck::Pod;
use farside_core::api::window::{Buffer, Function, Layout, Opcode, Transfer};
use farside_core::api::{Bytes, Read, Write};

/// The origin's buffers: the data to send, and where to store the target's contents.
type Buffers<'a> = (Option<Bytes<'a, Read>>, Option<Bytes<'a, Write>>);

/// # Transfers
///
/// Each transfer addresses the elements of `rank` starting at `index`. A write is complete at the
/// next flush, or when its epoch ends. Until then puts may overtake each other, but accumulates
/// from one origin stay in order.
impl<T: Pod> Window<'_, T> {
    #[inline(never)]
    #[track_caller]
    fn transfer(
        &self,
        routine: &'static str,
        opcode: Opcode,
        (rank, index): (usize, usize),
        (source, result): Buffers,
        notify: Option<usize>,
    ) -> Result<()> {
        let target = Layout::bytes(result.map_or(source.map_or(0, Bytes::len), Bytes::len));
        let (source, result) = (source.map(Buffer::whole), result.map(Buffer::whole));
        let transfer = Transfer {
            opcode,
            source,
            result,
            rank,
            displacement: displacement::<T>(index),
            target,
        };
        self.call(routine, |core| {
            // SAFETY: `flush_local` ends the engine's use of the buffers, even if either call
            // fails.
            unsafe { core.start_transfer(&transfer, notify) }.and(core.flush_local(Some(rank)))
        })
    }

    /// Writes `source` to the target's elements.
    #[inline]
    #[track_caller]
    pub fn put(&self, rank: usize, index: usize, source: &[T]) -> Result<()> {
        let source = Bytes::of(source);
        match self.core.direct(rank, displacement::<T>(index), source.len()) {
            Some(target) => {
                target.copy_from(source);
                Ok(())
            }
            None => {
                self.transfer("Window::put", Opcode::Put, (rank, index), (Some(source), None), None)
            }
        }
    }

    /// Fills `dest` with the target's elements.
    #[inline]
    #[track_caller]
    pub fn get(&self, rank: usize, index: usize, dest: &mut [T]) -> Result<()> {
        let dest = Bytes::of_mut(dest);
        match self.core.direct(rank, displacement::<T>(index), dest.len()) {
            Some(target) => {
                dest.copy_from(target);
                Ok(())
            }
            None => {
                self.transfer("Window::get", Opcode::Get, (rank, index), (None, Some(dest)), None)
            }
        }
    }

    /// A put that adds 1 to `counter` on `rank` once the data has arrived. It needs no flush.
    #[track_caller]
    pub fn put_notify(
        &self,
        rank: usize,
        index: usize,
        source: &[T],
        counter: usize,
    ) -> Result<()> {
        self.transfer(
            "Window::put_notify",
            Opcode::Put,
            (rank, index),
            (Some(Bytes::of(source)), None),
            Some(counter),
        )
    }

    /// A get that adds 1 to `counter` on `rank` once the data has been read.
    #[track_caller]
    pub fn get_notify(
        &self,
        rank: usize,
        index: usize,
        dest: &mut [T],
        counter: usize,
    ) -> Result<()> {
        self.transfer(
            "Window::get_notify",
            Opcode::Get,
            (rank, index),
            (None, Some(Bytes::of_mut(dest))),
            Some(counter),
        )
    }

    /// Gives this rank `count` notification counters, all at 0. Collective. The limit is 1024
    /// counters, or one for each rank if that is more.
    #[track_caller]
    pub fn set_counters(&self, count: usize) -> Result<()> {
        self.call("Window::set_counters", |core| core.set_counters(count))
    }

    /// The number of notification counters that `rank` has.
    #[track_caller]
    pub fn counters(&self, rank: usize) -> Result<usize> {
        self.call("Window::counters", |core| core.counters(rank))
    }

    /// The value of this rank's `counter`.
    #[track_caller]
    pub fn notifications(&self, counter: usize) -> Result<u64> {
        self.call("Window::notifications", |core| core.notifications(counter, false))
    }

    /// Returns the value of this rank's `counter` and resets it to 0, in one atomic step.
    #[track_caller]
    pub fn take_notifications(&self, counter: usize) -> Result<u64> {
        self.call("Window::take_notifications", |core| core.notifications(counter, true))
    }

    /// Waits until this rank's `counter` is at least `threshold`, and returns its value.
    #[track_caller]
    pub fn wait_for(&self, counter: usize, threshold: u64) -> Result<u64> {
        self.call("Window::wait_for", |core| core.await_notifications(counter, threshold))
    }
}

/// # Accumulates
///
/// Accumulates are transfers that are atomic with respect to each other, element by element, even
/// if their operators differ.
impl<T: Element> Window<'_, T> {
    #[inline(always)]
    #[track_caller]
    fn combine(
        &self,
        routine: &'static str,
        (rank, index): (usize, usize),
        source: &[T],
        old: Option<&mut [T]>,
        operator: Operator,
    ) -> Result<()> {
        let operator = operator.on::<T>();
        let (source, old) = (Bytes::of(source), old.map(Bytes::of_mut));
        let target = (rank, displacement::<T>(index));
        match self
            .core
            .kernel(operator)
            .and_then(|kernel| self.core.accumulate_directly(target, kernel, source, old))
        {
            Some(()) => Ok(()),
            None => {
                let source = Some(source).filter(|_| operator.function != Function::Keep);
                self.transfer(
                    routine,
                    Opcode::Accumulate(operator),
                    (rank, index),
                    (source, old),
                    None,
                )
            }
        }
    }

    /// Combines `source` into the target's elements.
    #[inline]
    #[track_caller]
    pub fn accumulate(
        &self,
        rank: usize,
        index: usize,
        source: &[T],
        operator: Operator,
    ) -> Result<()> {
        self.combine("Window::accumulate", (rank, index), source, None, operator)
    }

    /// Like [`accumulate`](Self::accumulate), and fills `old` with the target's previous elements.
    ///
    /// # Panics
    /// If the two slices differ in length.
    #[inline]
    #[track_caller]
    pub fn fetch_accumulate(
        &self,
        rank: usize,
        index: usize,
        source: &[T],
        old: &mut [T],
        operator: Operator,
    ) -> Result<()> {
        assert!(
            source.len() == old.len(),
            "old has {} elements, but must have {}",
            old.len(),
            source.len()
        );
        self.combine("Window::fetch_accumulate", (rank, index), source, Some(old), operator)
    }

    /// Writes `new` if the element holds `current`, and returns what it held.
    #[track_caller]
    pub fn compare_and_swap(&self, rank: usize, index: usize, current: T, new: T) -> Result<T>
    where
        T: AtomicInteger,
    {
        let opcode = Opcode::Accumulate(accumulate_op::<T>(Function::CompareSwap));
        let operand = [new, current];
        let mut old = [new];
        let buffers = (Some(Bytes::of(&operand)), Some(Bytes::of_mut(&mut old)));
        self.transfer("Window::compare_and_swap", opcode, (rank, index), buffers, None)
            .map(|()| old[0])
    }
}
