//! Steps: the one language for communication that is described now and done later.
//!
//! A plan is a list of steps. So is what a CUDA stream hands to the agent, and each request of a kernel is
//! decoded into steps too.

use crate::context::indirect::IndirectMemory;
use crate::context::route::{LoadInto, Route, UntypedAtomic};
use crate::error::{Error, Result};
use crate::kernel::bytes::{Access, Bytes, Read, Scratch, Write};
use crate::kernel::reduce::Fold;
use crate::kernel::strided::Blocks;
use crate::memory::symmetric::Span;
use crate::pe::Pe;
use crate::progress::agent::WorkStatus;
use crate::team::call::{BoxedFold, CollectiveCall};
use crate::transport::shm::{Atomic, Signal};

/// Bytes on one PE.
#[derive(Clone, Copy)]
pub struct Target<A>(pub Span<'static, A>, pub Pe);

impl<A: Access> Target<A> {
    /// Bytes of this process, symmetric or not.
    pub fn local(bytes: Bytes<'static, A>) -> Self {
        Self(Span::private(bytes), Pe(0))
    }
}

/// One thing to do.
#[expect(missing_docs, reason = "each variant's comment names its fields")]
pub enum Step {
    /// Run `k` goes on once the `signal` is at least `threshold + k * stride`.
    Wait { signal: Bytes<'static, Read>, threshold: u64, stride: u64 },
    /// A put or a get.
    Copy { to: Target<Write>, from: Target<Read> },
    /// A strided put or get.
    Strided { to: Target<Write>, to_blocks: Blocks, from: Target<Read>, blocks: Blocks },
    /// A put-with-signal.
    PutSignal { to: Target<Write>, from: Target<Read>, word: Target<Write>, signal: Signal },
    /// A signal with no data.
    Signal { word: Target<Write>, signal: Signal },
    /// An atomic read of an aligned word into `old`.
    Fetch { word: Target<Read>, old: Bytes<'static, Write> },
    /// An atomic on an aligned word. Its old value goes to `old`.
    Atomic { word: Target<Write>, atomic: Atomic, old: Option<Bytes<'static, Write>> },
    /// `dest = dest op source`, on this PE.
    Fold { dest: Bytes<'static, Write>, source: Bytes<'static, Read>, operator: BoxedFold },
    /// A fence.
    Fence,
    /// A quiet.
    Quiet,
    /// A function that is called until it returns [`WorkStatus::Done`]. It must not block.
    Callback(Box<dyn FnMut() -> Result<WorkStatus> + Send>),
    /// A collective call. Only a plan takes these: see [`Plan::add_collective`](super::Plan::add_collective).
    Collective(CollectiveCall),
}

impl Step {
    /// The bytes that it moves.
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Copy { from, .. } | Self::Strided { from, .. } | Self::PutSignal { from, .. } => {
                from.0.len()
            }
            Self::Fold { source, .. } => source.len(),
            Self::Collective(call) => call.bytes(),
            _ => 0,
        }
    }

    /// Whether it has a target in indirect memory. Fails if a local buffer is in the device heap, unless that buffer is one side
    /// of a transfer whose target is there too.
    pub(super) fn is_indirect(&self, indirect: &IndirectMemory) -> Result<bool> {
        let none = (Bytes::of::<u8>(&[]), "");
        let (target, word, locals) = match self {
            Self::Copy { to, from } | Self::Strided { to, from, .. } if to.0.is_private() => {
                (Some(from.0.offset()), None, [(to.0.local().readable(), "dest"), none])
            }
            Self::Copy { to, from } | Self::Strided { to, from, .. } => {
                (Some(to.0.offset()), None, [(from.0.local(), "source"), none])
            }
            Self::PutSignal { to, from, word, .. } => {
                (Some(to.0.offset()), Some(word.0.offset()), [(from.0.local(), "source"), none])
            }
            Self::Signal { word, .. } | Self::Atomic { word, old: None, .. } => {
                (None, Some(word.0.offset()), [none; 2])
            }
            Self::Atomic { word, old: Some(old), .. } => {
                (None, Some(word.0.offset()), [(old.readable(), "fetch"), none])
            }
            Self::Fetch { word, old } => {
                (None, Some(word.0.offset()), [(old.readable(), "fetch"), none])
            }
            Self::Fold { dest, source, .. } => {
                (None, None, [(dest.readable(), "dest"), (*source, "source")])
            }
            _ => return Ok(false),
        };
        let [target, word] = [target, word].map(|offset| offset?.indirect_address());
        let is_on_device =
            |address, len| indirect.find(address, len).is_some_and(|region| region.is_on_device());
        match locals.into_iter().find(|(bytes, _)| is_on_device(bytes.start().addr(), bytes.len()))
        {
            Some((bytes, argument)) if !target.is_some_and(|target| is_on_device(target, 1)) => {
                Err(Error::OnDevice { argument, address: bytes.start().addr() })
            }
            _ => Ok(target.or(word).is_some()),
        }
    }

    /// Takes the step, which is not a collective call, as part of run number `run`. If it does not return
    /// [`WorkStatus::Done`], the step must be taken again later.
    #[inline(always)]
    pub fn take(&mut self, route: Route, run: u64) -> Result<WorkStatus> {
        match self {
            Self::Wait { signal, threshold, stride } => {
                // A threshold past the largest signal is never reached.
                let threshold = u128::from(*threshold) + u128::from(run) * u128::from(*stride);
                if u128::from(signal.load::<u64>()) < threshold {
                    // SAFETY: the agent only loads the word that it waits for.
                    let word = unsafe { signal.as_atomic() };
                    return Ok(WorkStatus::AwaitingSignal(
                        word,
                        threshold.try_into().unwrap_or(u64::MAX),
                    ));
                }
            }
            Self::Copy { to, from } => route.copy((to.0, to.1), (from.0, from.1)),
            Self::Strided { to, to_blocks, from, blocks } => {
                route.copy_blocks((to.0, to.1, *to_blocks), (from.0, from.1, *blocks))
            }
            Self::PutSignal { to, from, word, signal } => {
                route.put_signal(to.0, from.0.on(from.1), word.0, *signal, to.1)
            }
            Self::Signal { word, signal } => route.perform(*signal, word.0, word.1),
            Self::Fetch { word, old } => route.perform(LoadInto(*old), word.0, word.1),
            Self::Atomic { word, atomic, old } => {
                route.perform(
                    UntypedAtomic { atomic: *atomic, len: word.0.len(), old: *old },
                    word.0,
                    word.1,
                );
            }
            Self::Fold { dest, source, operator } => {
                let mut copy = dest.overlaps_shifted(*source).then(|| Scratch::copy_of(*source));
                let source = copy.as_mut().map_or(*source, |copy| copy.bytes().readable());
                Fold::fold(&**operator, *dest, dest.readable(), source);
            }
            Self::Fence => route.fence(),
            Self::Quiet => route.quiet(),
            Self::Callback(callback) => return callback(),
            Self::Collective(_) => unreachable!("it needs a call sequence"),
        }
        Ok(WorkStatus::Done)
    }
}
