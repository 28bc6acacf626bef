//! The one-sided operations, carried out on a target that is mapped in this process.
//!
//! Each is complete when it returns, so a nonblocking form is the same operation. Writes are relaxed
//! and reads acquire; a fence, a quiet or a put-with-signal supplies the release that they pair with.

use super::large;
use crate::kernel::accumulate::{Function, Opcode};
use crate::kernel::bytes::{Access, Bytes, Read, Write, prefetch};
use crate::kernel::strided;
use crate::kernel::strided::Blocks;
use crate::sync::atomic::{AtomicU64, Integer, Ordering, Scalar, Update, fence};
use std::marker::PhantomData;

/// Something done to the bytes of a symmetric object on one PE.
pub trait Operation {
    /// What the origin gets back.
    type Output;
    /// Whether it writes the target.
    type Access: Access;
    /// What the standard calls the target's address.
    const ARGUMENT: &'static str = if <Self::Access as Access>::WRITES { "dest" } else { "source" };
    /// The target's address is a multiple of this.
    const ALIGN: usize = 1;
    /// The target's length in bytes.
    #[inline(always)]
    fn extent(&self) -> usize {
        Self::ALIGN
    }
    /// Applies it to the target's bytes.
    fn apply(self, target: Bytes<'_, Self::Access>) -> Self::Output;
}

/// Orders this thread's earlier writes before its later ones.
#[inline(always)]
pub fn order_writes() {
    fence(Ordering::Release); // Pairs with the acquiring load that sees a later write.
}

/// Makes this thread's earlier writes visible to every PE, before it reads or writes again.
#[inline(always)]
pub fn complete_writes() {
    fence(Ordering::SeqCst); // Pairs with the same fence on other PEs, and with acquiring loads.
}

/// Copies local bytes to the target.
pub struct Put<'a>(pub Bytes<'a, Read>);

impl Operation for Put<'_> {
    type Output = ();
    type Access = Write;
    #[inline(always)]
    fn extent(&self) -> usize {
        self.0.len()
    }
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Write>) {
        if self.0.len() < large::LEAST {
            target.copy_from(self.0)
        } else {
            large::copy(target, self.0)
        }
    }
}

/// Copies the target to local bytes.
pub struct Get<'a>(pub Bytes<'a, Write>);

impl Operation for Get<'_> {
    type Output = ();
    type Access = Read;
    #[inline(always)]
    fn extent(&self) -> usize {
        self.0.len()
    }
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Read>) {
        self.0.copy_from(target);
        fence(Ordering::Acquire); // Keeps gets in order, for programs that poll with them.
    }
}

/// A put (`A` is [`Read`]) or a get (`A` is [`Write`]) of blocks.
pub struct Strided<'a, A> {
    /// The extent of the local blocks.
    pub local: Bytes<'a, A>,
    /// The blocks on this PE.
    pub here: Blocks,
    /// The blocks on the target.
    pub there: Blocks,
}

impl Operation for Strided<'_, Read> {
    type Output = ();
    type Access = Write;
    fn extent(&self) -> usize {
        self.there.extent()
    }
    fn apply(self, target: Bytes<'_, Write>) {
        strided::copy(target, self.there, self.local, self.here);
    }
}

impl Operation for Strided<'_, Write> {
    type Output = ();
    type Access = Read;
    fn extent(&self) -> usize {
        self.there.extent()
    }
    fn apply(self, target: Bytes<'_, Read>) {
        strided::copy(self.local, self.here, target, self.there);
        fence(Ordering::Acquire); // As for `Get`.
    }
}

/// Reads one word.
pub struct Load<T>(pub PhantomData<T>);

impl<T: Scalar> Operation for Load<T> {
    type Output = T;
    type Access = Read;
    const ALIGN: usize = size_of::<T>();
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Read>) -> T {
        target.load()
    }
}

/// Writes one word.
pub struct Store<T>(pub T);

impl<T: Scalar> Operation for Store<T> {
    type Output = ();
    type Access = Write;
    const ALIGN: usize = size_of::<T>();
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Write>) {
        T::store(target.atomic::<T>(), self.0, Ordering::Relaxed);
    }
}

/// Writes one word and returns what it held.
pub struct Swap<T>(pub T);

impl<T: Scalar> Operation for Swap<T> {
    type Output = T;
    type Access = Write;
    const ALIGN: usize = size_of::<T>();
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Write>) -> T {
        T::swap(target.atomic::<T>(), self.0, Ordering::Acquire)
    }
}

impl<T: Integer> Operation for Update<T> {
    type Output = T;
    type Access = Write;
    const ALIGN: usize = size_of::<T>();
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Write>) -> T {
        T::update(target.atomic::<T>(), self, Ordering::Acquire)
    }
}

/// An atomic operation that writes, on the bits of a word of 4 or 8 bytes.
#[derive(Clone, Copy, Debug)]
pub enum Atomic {
    /// Writes the word.
    Store(u64),
    /// Writes the word, and gives what it held.
    Swap(u64),
    /// Changes the word, and gives what it held.
    Update(Update<u64>),
}

/// The bits of a number of 4 or 8 bytes, as an [`Atomic`] takes them.
pub fn bits<T: bytemuck::Pod>(value: T) -> u64 {
    if size_of::<T>() == 4 { bytemuck::cast::<T, u32>(value).into() } else { bytemuck::cast(value) }
}

impl Atomic {
    /// Applies it to `word`. The old value goes to `old`, if that is given.
    pub fn apply(self, word: Bytes<Write>, old: Option<Bytes<Write>>) {
        if word.len() == 4 {
            self.apply_as(word, old, |bits| bits as u32)
        } else {
            self.apply_as(word, old, |bits| bits)
        }
    }

    /// Calls `work` with the accumulate that does the same to a word of `len` bytes, and with that accumulate's operand.
    pub fn as_accumulate<T>(self, len: usize, work: impl FnOnce(Opcode, Bytes<Read>) -> T) -> T {
        let (function, wide) = match self {
            Self::Store(value) | Self::Swap(value) => (Function::Replace, [value, 0]),
            Self::Update(Update::Add(value)) => (Function::Sum, [value, 0]),
            Self::Update(Update::And(value)) => (Function::And, [value, 0]),
            Self::Update(Update::Or(value)) => (Function::Or, [value, 0]),
            Self::Update(Update::Xor(value)) => (Function::Xor, [value, 0]),
            Self::Update(Update::CompareSwap(expected, value)) => {
                (Function::CompareSwap, [value, expected])
            }
        };
        let (opcode, narrow) = (Opcode::on_word(len, function), wide.map(|value| value as u32));
        work(
            opcode,
            if len == 4 { Bytes::of(&narrow) } else { Bytes::of(&wide) }
                .part(0, opcode.operand(len)),
        )
    }

    #[inline(always)]
    fn apply_as<T: Integer>(
        self,
        word: Bytes<Write>,
        old: Option<Bytes<Write>>,
        narrow: impl Fn(u64) -> T,
    ) {
        let held = match self {
            Self::Store(bits) => return Store(narrow(bits)).apply(word),
            Self::Swap(bits) => Swap(narrow(bits)).apply(word),
            Self::Update(update) => update.map(narrow).apply(word),
        };
        old.into_iter().for_each(|old| old.copy_from(Bytes::of(&[held])));
    }
}

impl From<Signal> for Atomic {
    fn from(signal: Signal) -> Self {
        match signal {
            Signal::Set(value) => Self::Store(value),
            Signal::Add(value) => Self::Update(Update::Add(value)),
        }
    }
}

/// How a signal changes.
#[derive(Clone, Copy, Debug)]
pub enum Signal {
    /// It takes this value.
    Set(u64),
    /// It grows by this value.
    Add(u64),
}

impl Signal {
    /// Changes the word, and orders nothing.
    #[inline(always)]
    pub fn send_bare(self, word: &AtomicU64) {
        self.change(word, Ordering::Relaxed);
    }

    /// Changes the word after the payload that this thread has just copied. It does not wait for
    /// anything to become visible: on x86 it is the same instruction as [`Self::send_bare`].
    #[inline(always)]
    pub fn send_after_payload(self, word: &AtomicU64) {
        self.change(word, Ordering::Release); // Pairs with the acquiring load of a wait.
    }

    #[inline(always)]
    fn change(self, word: &AtomicU64, order: Ordering) {
        match self {
            Self::Set(value) => word.store(value, order),
            Self::Add(value) => _ = word.fetch_add(value, order),
        }
    }
}

impl Operation for Signal {
    type Output = ();
    type Access = Write;
    const ARGUMENT: &'static str = "sig_addr";
    const ALIGN: usize = size_of::<u64>();
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Write>) {
        self.send_bare(target.atomic::<u64>());
    }
}

/// Put-with-signal: whoever sees the signal sees the payload.
#[inline(always)]
pub fn put_signal(
    dest: Bytes<'_, Write>,
    source: Bytes<'_, Read>,
    word: Bytes<'_, Write>,
    signal: Signal,
) {
    // Fetching the destination's cache line can then overlap an earlier load that is still in flight.
    prefetch(dest.start());

    Put(source).apply(dest);
    signal.send_after_payload(word.atomic::<u64>());
}
