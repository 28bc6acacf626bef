//! A team's blocking collectives.

use crate::block::element_size;
use crate::bounds::member;
use crate::error::{InRoutine, Result};
use crate::inspect;
use crate::slice::Slice;
use crate::team::Team;
use bytemuck::Pod;
use farside_core::api::collective::{self, Group};
use farside_core::api::{self, Bytes, Elementwise, Member, ReduceKind};

/// The words in the largest value that a collective takes by value.
pub(crate) const VALUE_WORDS: usize = 8;

/// Whether a `T` fits one word. A call fails to compile if `T` is too large to pass by value.
pub(crate) const fn is_one_word<T>() -> bool {
    const {
        assert!(size_of::<T>() <= VALUE_WORDS * 8, "a value has 64 bytes at most; use an array");
        element_size::<T>() <= 8
    }
}

pub(crate) fn kernel<T: Pod, F: Fn(T, T) -> T>(operator: F) -> Elementwise<T, F> {
    // SAFETY: `T` is `Pod`, so every bit pattern is a valid `T`.
    unsafe { Elementwise::new(operator) }
}

/// Converts both arguments to slices, and panics unless `dest` is `times` as long as `source`.
#[inline(always)]
#[track_caller]
pub(crate) fn checked_pair<'d, 's, T: Pod>(
    dest: impl Into<Slice<'d, T>>,
    source: impl Into<Slice<'s, T>>,
    times: usize,
) -> (Slice<'d, T>, Slice<'s, T>) {
    let (dest, source) = (dest.into(), source.into());
    crate::bounds::check_dest(dest.len(), source.len() * times);
    (dest, source)
}

/// Checks the arrays of an alltoall among `size` members, each array given as (length, stride).
/// Returns how many elements a member sends to each member.
#[inline]
#[track_caller]
pub(crate) fn alltoall_count(size: usize, dest: (usize, usize), source: (usize, usize)) -> usize {
    assert!(dest.1 > 0 && source.1 > 0, "strides must be at least 1");
    let [to, from] = [dest, source].map(|(len, stride)| len.div_ceil(stride));
    crate::bounds::check_dest(to, from);
    assert!(from.is_multiple_of(size), "{from} elements do not divide among {size} PEs");
    from / size
}

/// # Collectives
///
/// These methods are collective. Unless a method says otherwise, it fails only if a member is in a
/// different collective call. It panics if a length or a root is wrong.
///
/// Every member must pass the same slice as `dest`. The same goes for the `source` of a broadcast,
/// a reduction or a scan. The members compare a short hash of their slices, so a mismatch nearly
/// always gives an [`OutOfStep`](crate::ErrorKind::OutOfStep) error.
///
/// A member may write to a peer's `dest` as soon as it enters the call, even if that peer has not
/// entered yet. So every member must have finished with the old contents of `dest` before any
/// member makes the call. This team's barrier, `reduce_value` or `alltoall` ensures that, and so
/// does a local phase. A broadcast does not, because its root may return without waiting. When a
/// call returns, this PE's `dest` is filled and its `source` may be modified.
///
/// An operator must be associative, but need not be commutative: operands are combined in rank
/// order. A reduction gives the same bits on every PE and in every run.
///
/// `dest` may overlap `source`, wholly or in part. The result is as if every member had read its
/// `source` before any member wrote, which may cost an extra copy and an extra barrier. In a team
/// within one node, an fcollect or an alltoall may fail if its arrays overlap on some members and
/// not on others.
///
/// The `_value` methods need no symmetric memory. They take a value of up to 64 bytes.
///
/// ```
/// # use farside::op;
/// # farside::run(|job| {
/// let counts = job.array::<u32>(3)?;
/// counts.own().put(0, &[1, 2, 3]);
/// job.world().reduce(&counts, &counts, op::sum)?;
/// assert_eq!(counts.own().at(2).get() as usize, 3 * job.pes());
///
/// // The least residual, and the PE that has it.
/// let mine = [1.5, job.pe() as f64];
/// let best = job.world().reduce_value(mine, |a, b| if b[0] < a[0] { b } else { a })?;
/// assert_eq!(best, [1.5, 0.0]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
impl Team<'_> {
    #[inline(always)]
    fn group(&self) -> Group<'_> {
        api::prepare(self.core());
        Group::Strict(self.core())
    }

    /// Copies the `source` of rank `root` to the `dest` of every member, including the root.
    #[inline]
    #[track_caller]
    pub fn broadcast<'a, T: Pod>(
        &self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
        root: usize,
    ) -> Result<()> {
        let _call = inspect::enter_on::<T>("Team::broadcast");
        let group = self.group();
        let (dest, source) = checked_pair(dest, source, 1);
        member(self.core().pe_set(), root);
        let (dest, source) = (Some(dest.span()), source.span().readable());
        collective::broadcast(group, dest, source, root as isize).in_routine("Team::broadcast")
    }

    /// Returns the `value` of the member of rank `root`.
    #[inline]
    #[track_caller]
    pub fn broadcast_value<T: Pod>(&self, value: T, root: usize) -> Result<T> {
        let _call = inspect::enter_on::<T>("Team::broadcast_value");
        api::prepare(self.core());
        member(self.core().pe_set(), root);
        let mut value = [value];
        let bytes = Bytes::of_mut(&mut value);
        let outcome = if is_one_word::<T>() {
            collective::broadcast_private::<1>(self.core(), bytes, root)
        } else {
            collective::broadcast_private::<VALUE_WORDS>(self.core(), bytes, root)
        };
        outcome.in_routine("Team::broadcast_value").map(|()| value[0])
    }

    /// Fills every member's `dest` with the members' `source`s, all of one length, in rank order.
    #[track_caller]
    pub fn fcollect<'a, T: Pod>(
        &self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
    ) -> Result<()> {
        let _call = inspect::enter_on::<T>("Team::fcollect");
        let (dest, source) = checked_pair(dest, source, self.size());
        collective::fcollect(self.group(), dest.span(), source.span().local().readable())
            .in_routine("Team::fcollect")
    }

    /// Like [`fcollect`](Self::fcollect), but the `source`s may differ in length. Returns the total
    /// number of elements.
    ///
    /// # Errors
    /// Also fails if `dest` is shorter than that total.
    #[track_caller]
    pub fn collect<'a, T: Pod>(
        &self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
    ) -> Result<usize> {
        let _call = inspect::enter_on::<T>("Team::collect");
        let (dest, source) = (dest.into().span(), source.into().span().local().readable());

        let bytes = collective::collect(self.group(), dest, source).in_routine("Team::collect")?;
        Ok(bytes / size_of::<T>())
    }

    /// Cuts `source` and `dest` into one equal part for each member, and sends part `j` of member
    /// `i`'s `source` to part `i` of member `j`'s `dest`.
    #[track_caller]
    pub fn alltoall<'a, T: Pod>(
        &self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
    ) -> Result<()> {
        let _call = inspect::enter_on::<T>("Team::alltoall");
        let (dest, source) = (dest.into(), source.into());
        alltoall_count(self.size(), (dest.len(), 1), (source.len(), 1));
        collective::alltoall(self.group(), dest.span(), source.span().local().readable())
            .in_routine("Team::alltoall")
    }

    /// Like [`alltoall`](Self::alltoall), but uses only the elements whose index is a multiple of
    /// their array's stride.
    #[track_caller]
    pub fn alltoall_strided<'a, T: Pod>(
        &self,
        dest: impl Into<Slice<'a, T>>,
        dest_stride: usize,
        source: impl Into<Slice<'a, T>>,
        source_stride: usize,
    ) -> Result<()> {
        let _call = inspect::enter_on::<T>("Team::alltoall_strided");
        let (dest, source) = (dest.into(), source.into());
        let count =
            alltoall_count(self.size(), (dest.len(), dest_stride), (source.len(), source_stride));
        let dest = (dest.span(), dest_stride);
        let source = (source.span().local().readable(), source_stride);
        collective::alltoall_strided(self.group(), dest, source, count, size_of::<T>())
            .in_routine("Team::alltoall_strided")
    }

    #[inline(always)]
    #[track_caller]
    fn fold<T: Pod>(
        &self,
        routine: &str,
        (dest, source): (Slice<T>, Slice<T>),
        operator: impl Fn(T, T) -> T,
        kind: ReduceKind,
    ) -> Result<()> {
        let (dest, source) = (dest.span(), source.span().readable());
        collective::reduce(self.group(), dest, source, &kernel(operator), kind).in_routine(routine)
    }

    #[inline(always)]
    fn fold_value<T: Pod>(
        &self,
        routine: &str,
        value: T,
        operator: impl Fn(T, T) -> T,
        kind: ReduceKind,
    ) -> Result<T> {
        api::prepare(self.core());
        let mut value = [value];
        let fold = &kernel(operator);
        let bytes = Bytes::of_mut(&mut value);
        let outcome = if is_one_word::<T>() {
            collective::reduce_private::<1>(self.core(), bytes, fold, kind)
        } else {
            collective::reduce_private::<VALUE_WORDS>(self.core(), bytes, fold, kind)
        };
        outcome.in_routine(routine).map(|()| value[0])
    }
}

macro_rules! reductions {
    ($($kind:ident: $of_slices:ident, $of_value:ident, $whose:literal, $more:literal;)*) => {
        impl Team<'_> {$(
            #[doc = concat!("Combines the `source`s of ", $whose, " into `dest`, element by element.", $more)]
            #[inline]
            #[track_caller]
            pub fn $of_slices<'a, T: Pod>(
                &self,
                dest: impl Into<Slice<'a, T>>,
                source: impl Into<Slice<'a, T>>,
                operator: impl Fn(T, T) -> T + Sync,
            ) -> Result<()> {
                let _call = inspect::enter_on::<T>(concat!("Team::", stringify!($of_slices)));
                let routine = concat!("Team::", stringify!($of_slices));
                self.fold(routine, checked_pair(dest, source, 1), operator, ReduceKind::$kind)
            }

            #[doc = concat!("Combines the `value`s of ", $whose, ".", $more)]
            #[inline]
            #[track_caller]
            pub fn $of_value<T: Pod>(&self, value: T, operator: impl Fn(T, T) -> T + Sync) -> Result<T> {
                let _call = inspect::enter_on::<T>(concat!("Team::", stringify!($of_value)));
                self.fold_value(concat!("Team::", stringify!($of_value)), value, operator, ReduceKind::$kind)
            }
        )*}
    };
}

reductions! {
    All: reduce, reduce_value, "all members", "";
    Inclusive: inclusive_scan, inclusive_scan_value, "the ranks up to and including this one", "";
    Exclusive: exclusive_scan, exclusive_scan_value, "the ranks below this one", " Rank 0 gets zeros.";
}
