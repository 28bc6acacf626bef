//! Routes each operation: a load or a store if the target is directly reachable, and a stream
//! otherwise.

use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::strided::Blocks;
use crate::memory::Offset;
use crate::memory::symmetric::Span;
use crate::pe::Pe;
use crate::protocol::stream::{Action, Returns, Stream};
use crate::sync::atomic::{Integer, Scalar, Update};
use crate::transport::shm;
use crate::transport::shm::{
    Atomic, Get, Load, Operation, Put, Signal, Store, Strided, Swap, bits,
};

/// A symmetric object that only a stream reaches.
#[derive(Clone, Copy)]
pub struct StreamTarget<'a> {
    /// The stream that reaches the object.
    pub stream: &'a Stream,
    /// The PE that owns the object.
    pub pe: Pe,
    /// The object's symmetric offset.
    pub offset: Offset,
}

impl StreamTarget<'_> {
    fn plus(self, bytes: usize) -> Self {
        Self { offset: Offset(self.offset.0 + bytes as u64), ..self }
    }

    #[inline]
    fn perform(self, action: Action) {
        self.stream.perform(self.pe, self.offset, action);
    }

    /// Starts `action`.
    ///
    /// # Safety
    /// The action's buffer must stay valid until the next quiet or, for a put, until the next local
    /// completion.
    #[inline]
    pub unsafe fn start(self, action: Action) {
        // SAFETY: the caller's promise.
        unsafe { self.stream.issue(self.pe, self.offset, action, Returns::Started) }
    }

    /// Puts `source`, then changes the signal at `word`.
    #[inline(never)]
    pub fn put_signal(self, source: Bytes<Read>, word: Offset, signal: Signal) {
        self.perform(Action::Put(source, Some((word, signal))));
    }

    fn fetch<T: Scalar>(self, operation: impl Fetching<Output = T>) -> T {
        let mut old = [T::zeroed()];
        self.perform(operation.action(Bytes::of_mut(&mut old)));
        old[0]
    }
}

/// An operation that can be sent on a stream as well as applied directly.
pub trait Routed: Operation {
    /// Performs the operation on a target that is not directly reachable.
    fn send(self, off_node: StreamTarget) -> Self::Output;
}

impl Routed for Put<'_> {
    #[inline]
    fn send(self, off_node: StreamTarget) {
        off_node.perform(Action::Put(self.0, None));
    }
}

impl Routed for Get<'_> {
    #[inline]
    fn send(self, off_node: StreamTarget) {
        off_node.perform(Action::Get(self.0));
    }
}

impl Routed for Strided<'_, Read> {
    fn send(self, off_node: StreamTarget) {
        for (here, there, len) in self.here.paired_with(self.there) {
            Put(self.local.part(here, len)).send(off_node.plus(there));
        }
    }
}

impl Routed for Strided<'_, Write> {
    fn send(self, off_node: StreamTarget) {
        off_node.stream.get_blocks(
            off_node.pe,
            &mut self.here.paired_with(self.there).map(|(here, there, len)| {
                (off_node.plus(there).offset, self.local.part(here, len))
            }),
        );
    }
}

impl<T: Scalar> Routed for Load<T> {
    fn send(self, off_node: StreamTarget) -> T {
        off_node.fetch(self)
    }
}

impl<T: Scalar> Routed for Store<T> {
    #[inline]
    fn send(self, off_node: StreamTarget) {
        off_node.perform(Action::Atomic(size_of::<T>(), Atomic::Store(bits(self.0)), None));
    }
}

impl<T: Scalar> Routed for Swap<T> {
    fn send(self, off_node: StreamTarget) -> T {
        off_node.fetch(self)
    }
}

impl<T: Integer> Routed for Update<T> {
    fn send(self, off_node: StreamTarget) -> T {
        off_node.fetch(self)
    }
}

impl Routed for Signal {
    fn send(self, off_node: StreamTarget) {
        off_node.put_signal(Bytes::of::<u8>(&[]), off_node.offset, self);
    }
}

/// An atomic on a word of `len` bytes, whose old value goes to `old`, if that is given.
pub struct UntypedAtomic<'a> {
    /// The atomic operation.
    pub atomic: Atomic,
    /// The word's size in bytes: 4 or 8.
    pub len: usize,
    /// Receives the old value. It is `len` bytes long.
    pub old: Option<Bytes<'a, Write>>,
}

impl Operation for UntypedAtomic<'_> {
    type Output = ();
    type Access = Write;
    #[inline(always)]
    fn extent(&self) -> usize {
        self.len
    }
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Write>) {
        self.atomic.apply(target, self.old);
    }
}

impl Routed for UntypedAtomic<'_> {
    fn send(self, off_node: StreamTarget) {
        off_node.perform(Action::Atomic(self.len, self.atomic, self.old));
    }
}

/// An atomic update whose old value is not needed, so the caller does not wait for a reply.
pub struct NonFetching<T>(pub Update<T>);

impl<T: Integer> Operation for NonFetching<T> {
    type Output = ();
    type Access = Write;
    const ALIGN: usize = size_of::<T>();
    #[inline(always)]
    fn apply(self, target: Bytes<'_, Write>) {
        self.0.apply(target);
    }
}

impl<T: Integer> Routed for NonFetching<T> {
    fn send(self, off_node: StreamTarget) {
        UntypedAtomic { atomic: Atomic::Update(self.0.map(bits)), len: size_of::<T>(), old: None }
            .send(off_node);
    }
}

/// An operation that may remain outstanding until the next quiet.
pub struct Nonblocking<O>(O);

impl<O> Nonblocking<O> {
    /// # Safety
    /// The operation's local buffer must stay valid, and must not be accessed, until the next quiet
    /// of its context.
    #[inline(always)]
    pub unsafe fn new(operation: O) -> Self {
        Self(operation)
    }
}

impl<O: Operation> Operation for Nonblocking<O> {
    type Output = O::Output;
    type Access = O::Access;
    const ALIGN: usize = O::ALIGN;
    #[inline(always)]
    fn extent(&self) -> usize {
        self.0.extent()
    }
    #[inline(always)]
    fn apply(self, target: Bytes<'_, O::Access>) -> O::Output {
        self.0.apply(target)
    }
}

impl Routed for Nonblocking<Put<'_>> {
    fn send(self, off_node: StreamTarget) {
        // SAFETY: the promise of `new`'s caller.
        unsafe { off_node.start(Action::Put(self.0.0, None)) }
    }
}

impl Routed for Nonblocking<Get<'_>> {
    fn send(self, off_node: StreamTarget) {
        // SAFETY: the promise of `new`'s caller.
        unsafe { off_node.start(Action::Get(self.0.0)) }
    }
}

impl Routed for Nonblocking<Strided<'_, Read>> {
    fn send(self, off_node: StreamTarget) {
        for (here, there, len) in self.0.here.paired_with(self.0.there) {
            Nonblocking(Put(self.0.local.part(here, len))).send(off_node.plus(there));
        }
    }
}

impl Routed for Nonblocking<Strided<'_, Write>> {
    fn send(self, off_node: StreamTarget) {
        for (here, there, len) in self.0.here.paired_with(self.0.there) {
            Nonblocking(Get(self.0.local.part(here, len))).send(off_node.plus(there));
        }
    }
}

/// An atomic that returns the old value of its target.
pub trait Fetching: Operation<Output: Scalar> {
    /// How the operation changes its target, or `None` if it only reads.
    fn atomic(self) -> Option<Atomic>;

    /// The stream action that performs the operation and stores the fetched value in `old`.
    fn action(self, old: Bytes<Write>) -> Action
    where
        Self: Sized,
    {
        self.atomic()
            .map_or(Action::Load(old), |atomic| Action::Atomic(Self::ALIGN, atomic, Some(old)))
    }
}

impl<T: Scalar> Fetching for Load<T> {
    fn atomic(self) -> Option<Atomic> {
        None
    }
}

impl<T: Scalar> Fetching for Swap<T> {
    fn atomic(self) -> Option<Atomic> {
        Some(Atomic::Swap(bits(self.0)))
    }
}

impl<T: Integer> Fetching for Update<T> {
    fn atomic(self) -> Option<Atomic> {
        Some(Atomic::Update(self.map(bits)))
    }
}

/// A fetching atomic, and the local buffer that receives the fetched value.
pub struct Fetch<'a, O>(pub O, pub Bytes<'a, Write>);

impl<O: Fetching> Operation for Fetch<'_, O> {
    type Output = ();
    type Access = O::Access;
    const ALIGN: usize = O::ALIGN;
    #[inline(always)]
    fn apply(self, target: Bytes<'_, O::Access>) {
        self.1.copy_from(Bytes::of(&[self.0.apply(target)]));
    }
}

impl<O: Fetching> Routed for Nonblocking<Fetch<'_, O>> {
    fn send(self, off_node: StreamTarget) {
        let Fetch(operation, old) = self.0;
        let action = operation.action(old);
        // SAFETY: the promise of `new`'s caller.
        unsafe { off_node.start(action) }
    }
}

/// Reads one aligned word atomically, into these bytes.
pub struct LoadInto<'a>(pub Bytes<'a, Write>);

impl Operation for LoadInto<'_> {
    type Output = ();
    type Access = Read;
    fn extent(&self) -> usize {
        self.0.len()
    }
    /// Copying one aligned word is a single access, so a get is atomic here.
    fn apply(self, target: Bytes<'_, Read>) {
        Get(self.0).apply(target);
    }
}

impl Routed for LoadInto<'_> {
    fn send(self, off_node: StreamTarget) {
        off_node.perform(Action::Load(self.0));
    }
}

/// Whether a copy between two PEs is done as a put rather than a get. At least one of the PEs is on
/// this node.
#[inline(always)]
fn is_put((to, to_pe): (&Span<Write>, Pe), (from, from_pe): (&Span<Read>, Pe)) -> bool {
    !to.is_private() && to_pe != to.owner() && from.on_node(from_pe).is_some()
}

/// How one context's operations reach their targets. There is a stream if the job has several nodes
/// or is inspected.
#[derive(Clone, Copy)]
pub struct Route<'a>(pub Option<&'a Stream>);

impl<'a> Route<'a> {
    /// The object at `offset` on `pe`, which is not directly reachable.
    #[inline]
    pub fn off_node(self, offset: Offset, pe: Pe) -> StreamTarget<'a> {
        StreamTarget { stream: self.0.expect("the job has streams"), pe, offset }
    }

    /// Applies `operation` to `target` on `pe`.
    #[inline(always)]
    pub fn perform<O: Routed>(self, operation: O, target: Span<O::Access>, pe: Pe) -> O::Output {
        match target.direct(pe) {
            Some(bytes) => operation.apply(bytes),
            None => operation.send(self.off_node(target.offset(), pe)),
        }
    }

    /// Put-with-signal.
    #[inline(always)]
    pub fn put_signal(
        self,
        dest: Span<Write>,
        source: Bytes<Read>,
        word: Span<Write>,
        signal: Signal,
        pe: Pe,
    ) {
        match (dest.direct(pe), word.direct(pe)) {
            (Some(dest), Some(word)) => shm::put_signal(dest, source, word, signal),
            _ => self.off_node(dest.offset(), pe).put_signal(source, word.offset(), signal),
        }
    }

    /// Copies between two PEs, of which one at least is on this node.
    #[inline(always)]
    pub fn copy(self, (to, to_pe): (Span<Write>, Pe), (from, from_pe): (Span<Read>, Pe)) {
        if is_put((&to, to_pe), (&from, from_pe)) {
            self.perform(Put(from.on(from_pe)), to, to_pe)
        } else {
            self.perform(Get(to.on(to_pe)), from, from_pe)
        }
    }

    /// Like [`Self::copy`], for strided data. Each span covers exactly the extent of its blocks.
    pub fn copy_blocks(
        self,
        (to, to_pe, to_blocks): (Span<Write>, Pe, Blocks),
        (from, from_pe, blocks): (Span<Read>, Pe, Blocks),
    ) {
        if is_put((&to, to_pe), (&from, from_pe)) {
            self.perform(
                Strided { local: from.on(from_pe), here: blocks, there: to_blocks },
                to,
                to_pe,
            )
        } else {
            self.perform(
                Strided { local: to.on(to_pe), here: to_blocks, there: blocks },
                from,
                from_pe,
            )
        }
    }

    /// Orders the earlier writes to each PE before the later ones.
    #[inline(always)]
    pub fn fence(self) {
        shm::order_writes();
        if let Some(stream) = self.0 {
            stream.fence();
        }
    }

    /// Waits until the earlier operations on `pe` are complete.
    pub fn quiet_on(self, pe: Pe) {
        shm::complete_writes();
        if let Some(stream) = self.0 {
            stream.quiet_on(&|other| other == pe);
        }
    }

    /// Waits until the earlier operations are complete.
    #[inline(always)]
    pub fn quiet(self) {
        shm::complete_writes();
        if let Some(stream) = self.0 {
            stream.quiet();
        }
    }
}
