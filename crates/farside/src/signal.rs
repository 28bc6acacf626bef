//! Signals.

use crate::block::{Block, CACHE_LINE};
use crate::bounds::member;
use crate::error::{InRoutine, Result};
use crate::inspect;
use farside_core::api::{self, Bytes, Engine, Pe, Purpose, Route, Span, Write, process};
use std::fmt;
use std::sync::Arc;

/// How a signal changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SignalOp {
    /// Sets the signal to this value.
    Set(u64),
    /// Adds this value to the signal, atomically.
    Add(u64),
}

impl SignalOp {
    #[inline(always)]
    pub(crate) fn in_engine(self) -> api::Signal {
        match self {
            Self::Set(value) => api::Signal::Set(value),
            Self::Add(value) => api::Signal::Add(value),
        }
    }
}

/// A 64-bit counter on each PE, which peers change and its owner waits for. It starts at 0.
///
/// | The sender calls | A PE that sees the change knows |
/// |---|---|
/// | [`put_with_signal`](crate::Remote::put_with_signal) | That call's data has arrived. Earlier puts may not have |
/// | [`send`](Self::send), the bare signal | Nothing about any put |
/// | [`fence`](crate::Context::fence), then either | The sender's earlier puts to this PE, on that context, have arrived too |
/// | [`quiet`](crate::Context::quiet), then either | The sender's earlier puts to every PE, on that context, have arrived too |
///
/// ```
/// # use farside::SignalOp;
/// # farside::run(|job| {
/// let (data, ready) = (job.array::<u32>(2)?, job.signal()?);
/// let next = (job.pe() + 1) % job.pes();
/// data.on(next).at(0).put(3);
/// data.on(next).at(1).put(4);
/// job.fence();
/// ready.send(SignalOp::Add(1), next);
///
/// ready.wait_for(1);
/// assert_eq!(data.own().to_vec(), [3, 4]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
pub struct Signal<'j> {
    engine: &'j Engine,
    word: Span<'j, Write>,
    _block: Arc<Block<'j>>,
}

impl<'j> Signal<'j> {
    /// Collective.
    pub(crate) fn many(routine: &str, engine: &'j Engine, count: usize) -> Result<Vec<Self>> {
        let bytes = count.saturating_mul(CACHE_LINE);
        let block = Arc::new(Block::new(routine, engine, Purpose::Signals, bytes, CACHE_LINE)?);
        let word = |index| block.span.part(index * CACHE_LINE, 8);
        Ok((0..count).map(|i| Self { engine, word: word(i), _block: block.clone() }).collect())
    }

    #[inline(always)]
    pub(crate) fn word(&self) -> Span<'_, Write> {
        self.word
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn send_to(&self, routine: &'static str, pe: Pe, change: SignalOp, route: Route) {
        let target = self.word.direct(pe).ok_or_else(|| route.off_node(self.word.offset(), pe));
        crate::location::perform(routine, change.in_engine(), target);
    }

    /// Changes the signal on `pe`, on the default context. It is not ordered after any put.
    ///
    /// # Panics
    /// If there is no such PE.
    #[inline]
    #[track_caller]
    pub fn send(&self, change: SignalOp, pe: usize) {
        self.send_to(
            "Signal::send",
            member(&self.word.world(), pe),
            change,
            self.engine.world.route(),
        );
    }

    /// The signal on this PE.
    #[inline]
    #[track_caller]
    pub fn value(&self) -> u64 {
        let _call =
            inspect::enter_watching::<u64, 1>("Signal::value", || [self.word.local().readable()]);
        self.word.local().load()
    }

    /// Waits until the signal on this PE is at least `threshold`, and returns its value.
    #[inline]
    #[track_caller]
    pub fn wait_for(&self, threshold: u64) -> u64 {
        let _call = inspect::enter("Signal::wait_for");
        if let Some(inspector) = process::inspector() {
            inspector.compare(">=", Bytes::of(&[threshold]));
        }
        self.wait("Signal::wait_for", Some((">=", threshold)), |value| value >= threshold)
    }

    /// Waits until the signal on this PE satisfies `condition`, and returns the value that
    /// satisfied it.
    #[inline]
    #[track_caller]
    pub fn wait_until(&self, condition: impl Fn(u64) -> bool) -> u64 {
        self.wait("Signal::wait_until", None, condition)
    }

    #[inline]
    #[track_caller]
    fn wait(
        &self,
        routine: &'static str,
        goal: Option<(&'static str, u64)>,
        condition: impl Fn(u64) -> bool,
    ) -> u64 {
        let word = self.word.local();
        let _call = inspect::enter_watching::<u64, 1>(routine, || [word.readable()]);
        let waiter = api::described(
            self.engine.waiter(),
            inspect::subject(routine, Some(word.readable()), goal),
        );
        api::wait_until(waiter, || word.load(), condition).or_end_job(routine)
    }

    /// The signal's symmetric address, for C code in this process.
    pub fn as_ptr(&self) -> *mut u64 {
        self.word.local().start().cast()
    }
}

impl fmt::Debug for Signal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Signal").field(&self.value()).finish()
    }
}
