//! One element on one PE: plain access, atomics and waits.

use crate::block::element_size;
use crate::error::InRoutine;
use crate::inspect;
use crate::location::{self, Location};
use crate::number::{Atomic, AtomicFloat, AtomicInteger};
use bytemuck::{Pod, cast};
use farside_core::api::{
    self, Bytes, Engine, Get, Load, NonFetching, Put, Routed, Scalar, Store, Swap, Update,
};
use std::fmt;
use std::marker::PhantomData;

/// One element of symmetric memory on one PE, which may be this one.
///
/// It comes from [`Remote::at`](crate::Remote::at) or [`Cell::on`](crate::Cell::on), and stays on
/// the thread that made it.
///
/// Atomics on one element are atomic with respect to each other, from any PE. They imply no
/// ordering: like a put, an update is ordered after earlier ones only by a
/// [fence](crate::Context::fence).
///
/// ```
/// # farside::run(|job| {
/// let tickets = job.cell(0u64)?;
/// let mine = tickets.on(0).fetch_add(1);
/// assert!(mine < job.pes() as u64);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
#[derive(Clone, Copy)]
pub struct RemoteCell<'a, T> {
    engine: &'a Engine,
    location: Location<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Pod> RemoteCell<'a, T> {
    /// # Safety
    /// `location` is an aligned `T` in symmetric memory, to which no PE has a Rust reference during
    /// `'a`.
    #[inline(always)]
    pub(crate) unsafe fn new(engine: &'a Engine, location: Location<'a>) -> Self {
        Self { engine, location, element: PhantomData }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn perform<O: Routed>(&self, routine: &'static str, operation: O) -> O::Output {
        // SAFETY: the promise of `new`'s caller.
        location::perform(routine, operation, unsafe {
            self.location.bytes(size_of::<T>(), align_of::<T>())
        })
    }

    #[inline(always)]
    pub(crate) fn location(&self) -> Location<'a> {
        self.location
    }

    /// The field of the element that `select` picks, for example to make an atomic update of it. `select` gets an element of
    /// zeros, which only serves to find the field's place.
    ///
    /// ```
    /// # farside::run(|job| {
    /// let buckets = job.array::<[u32; 3]>(10)?;
    /// buckets.on(0).at(4).field(|bucket| &bucket[2]).add(1);
    /// # farside::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Panics
    /// If `select` returns something else than a part of its argument.
    #[inline(always)]
    #[track_caller]
    pub fn field<F: Pod>(&self, select: impl FnOnce(&T) -> &F) -> RemoteCell<'a, F> {
        let whole = T::zeroed();
        let offset =
            std::ptr::from_ref(select(&whole)).addr().wrapping_sub((&raw const whole).addr());
        assert!(
            offset <= size_of::<T>()
                && element_size::<F>() <= size_of::<T>() - offset
                && align_of::<F>() <= align_of::<T>(),
            "the closure must return a field of its argument"
        );
        // SAFETY: the field lies in the element. It is aligned in `whole`, and so in every `T`.
        unsafe { RemoteCell::new(self.engine, self.location.plus(offset)) }
    }

    /// Whether the CPU can load or store the element as a single `W`. This is false for an element
    /// behind a stream, which would treat such an access as an atomic.
    #[inline(always)]
    fn is_direct_word<W: Scalar>(&self) -> bool {
        size_of::<T>() == size_of::<W>()
            && align_of::<T>() == size_of::<W>()
            && self.location.stream().is_none()
    }

    /// Reads the element.
    #[inline(always)]
    #[track_caller]
    pub fn get(&self) -> T {
        if self.is_direct_word::<u64>() {
            cast(self.perform("RemoteCell::get", Load::<u64>(PhantomData)))
        } else if self.is_direct_word::<u32>() {
            cast(self.perform("RemoteCell::get", Load::<u32>(PhantomData)))
        } else {
            let mut value = [T::zeroed()];
            self.perform("RemoteCell::get", Get(Bytes::of_mut(&mut value)));
            value[0]
        }
    }

    /// Writes the element. It arrives by the next [quiet](crate::Context::quiet) or barrier.
    #[inline(always)]
    #[track_caller]
    pub fn put(&self, value: T) {
        if self.is_direct_word::<u64>() {
            self.perform("RemoteCell::put", Store::<u64>(cast(value)));
        } else if self.is_direct_word::<u32>() {
            self.perform("RemoteCell::put", Store::<u32>(cast(value)));
        } else {
            self.perform("RemoteCell::put", Put(Bytes::of(&[value])));
        }
    }
}

impl<T: Atomic> RemoteCell<'_, T> {
    /// Reads the element atomically.
    #[inline(always)]
    #[track_caller]
    pub fn load(&self) -> T {
        cast(self.perform("RemoteCell::load", Load::<T::AsScalar>(PhantomData)))
    }

    /// Writes the element atomically.
    #[inline(always)]
    #[track_caller]
    pub fn store(&self, value: T) {
        self.perform("RemoteCell::store", Store::<T::AsScalar>(cast(value)));
    }

    /// Writes the element, and returns what it held.
    #[inline(always)]
    #[track_caller]
    pub fn swap(&self, value: T) -> T {
        cast(self.perform("RemoteCell::swap", Swap::<T::AsScalar>(cast(value))))
    }

    /// Waits until the element satisfies `condition`, and returns the value that satisfied it.
    /// Waiting is cheapest on this PE's own element.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until(&self, condition: impl Fn(T) -> bool) -> T {
        const ROUTINE: &str = "RemoteCell::wait_until";
        let (memory, pe) = (&self.engine.memory, self.location.pe);
        // An inspected job sends on-node accesses through a stream too. A wait cannot be part of a
        // race, so it bypasses the stream and reads an on-node word directly.
        let on_node = self
            .location
            .offset()
            .and_then(|offset| memory.span_at(offset, size_of::<T>()).on_node(pe));
        let _call = match on_node {
            Some(word) => inspect::enter_watching::<T::AsScalar, 1>(ROUTINE, || [word.readable()]),
            None => inspect::enter(ROUTINE),
        };
        let load = || on_node.map_or_else(|| self.load(), |word| cast(word.load::<T::AsScalar>()));
        let subject = inspect::subject::<T::AsScalar>(ROUTINE, on_node.map(Bytes::readable), None);
        api::wait_until(api::described(self.engine.waiter(), subject), load, condition)
            .or_end_job(ROUTINE)
    }
}

macro_rules! updates {
    ($($update:ident: $non_fetching:ident, $fetching:ident, $what:literal;)*) => {$(
        #[doc = concat!($what, ", and returns what the element held.")]
        #[inline(always)]
        #[track_caller]
        pub fn $fetching(&self, value: T) -> T {
            cast(self.perform(concat!("RemoteCell::", stringify!($fetching)), Update::<T::AsInteger>::$update(cast(value))))
        }

        #[doc = concat!($what, ", without waiting for the old value.")]
        #[inline(always)]
        #[track_caller]
        pub fn $non_fetching(&self, value: T) {
            self.perform(concat!("RemoteCell::", stringify!($non_fetching)), NonFetching(Update::<T::AsInteger>::$update(cast(value))));
        }
    )*};
}

impl<T: AtomicInteger> RemoteCell<'_, T> {
    /// Writes `new` if the element holds `current`.
    ///
    /// # Errors
    /// The value that the element held, if that was not `current`.
    #[inline(always)]
    #[track_caller]
    pub fn compare_exchange(&self, current: T, new: T) -> Result<T, T> {
        let found = cast(self.perform(
            "RemoteCell::compare_exchange",
            Update::<T::AsInteger>::CompareSwap(cast(current), cast(new)),
        ));
        if found == current { Ok(found) } else { Err(found) }
    }

    updates! {
        Add: add, fetch_add, "Adds `value`";
        And: and, fetch_and, "Applies a bitwise AND with `value`";
        Or: or, fetch_or, "Applies a bitwise OR with `value`";
        Xor: xor, fetch_xor, "Applies a bitwise XOR with `value`";
    }
}

impl<T: AtomicFloat> RemoteCell<'_, T> {
    /// Adds `value` atomically, and returns what the element held.
    ///
    /// This is a loop of compare-and-swaps, so between nodes it takes at least two round trips. For many additions use a
    /// [`Mailbox`](crate::Mailbox), or a [window](crate::window)'s accumulate.
    #[inline]
    #[track_caller]
    pub fn fetch_add_float(&self, value: T) -> T {
        // SAFETY: the integer has the size and the alignment of `T`.
        let word = unsafe { RemoteCell::<T::Bits>::new(self.engine, self.location) };
        let mut old = word.load();
        while let Err(found) = word.compare_exchange(old, cast(cast::<_, T>(old) + value)) {
            old = found;
        }
        cast(old)
    }
}

impl<T> fmt::Debug for RemoteCell<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteCell").field("pe", &self.location.pe.0).finish_non_exhaustive()
    }
}
