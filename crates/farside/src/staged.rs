//! The collectives on ordinary slices, and the split by colour, which needs one of them.

use crate::block::element_size;
use crate::bounds::member;
use crate::error::{InRoutine, Result};
use crate::inspect;
use crate::staging::Staging;
use crate::team::Team;
use bytemuck::Pod;
use farside_core::api::{self, Kind, Member, ReduceKind, Tag};

const WORD: usize = size_of::<usize>();

/// # Collectives on ordinary slices
///
/// These methods need no symmetric memory, and no member has to be ready before another calls them. Their data passes through a window that the
/// team keeps, so they cost a few copies and a barrier more than the forms for arrays. Operators follow the same rules as there.
///
/// A method fails if a member is in a different collective call, or if there is no memory for the window.
///
/// ```
/// # use farside::op;
/// # farside::run(|job| {
/// let mut counts = vec![1; 100];
/// job.world().reduce_slice(&mut counts, op::sum)?;
/// assert_eq!(counts[99], job.pes());
///
/// // Rank `i` gets `i` copies of each member's number.
/// let buckets: Vec<_> = (0..job.pes()).map(|rank| vec![job.pe(); rank]).collect();
/// assert_eq!(job.world().alltoallv(&buckets)?[0], vec![0; job.pe()]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
impl Team<'_> {
    fn staged<T, R>(
        &self,
        call: (&str, Tag),
        len: usize,
        work: impl FnOnce(&mut Staging) -> api::Result<R>,
    ) -> Result<R> {
        let mut kept = self.staging.take();
        let outcome =
            Staging::with((call.0, call.1, size_of::<T>()), (self.core(), &mut kept), len, work);
        self.staging.set(kept);
        outcome.in_routine(call.0)
    }

    /// Joins the members' `part`s, which have `total` elements in all.
    fn concatenate<T: Pod>(&self, call: (&str, Tag), part: &[T], total: usize) -> Result<Vec<T>> {
        let join = |staging: &mut Staging| {
            staging.sweep(part.to_vec(), ReduceKind::All, Vec::extend_from_slice)
        };
        self.staged::<T, _>(call, WORD + total * element_size::<T>(), join)
            .map(Option::unwrap_or_default)
    }

    fn collect_in<T: Pod>(&self, routine: &str, part: &[T]) -> Result<Vec<T>> {
        let tag = Tag::new(Kind::Collect, size_of::<T>());
        let [total] = self
            .core()
            .combine(tag, [part.len() as u64], |[a], [b]| [a + b])
            .in_routine(routine)?;
        self.concatenate((routine, tag), part, total as usize)
    }

    fn fold_slice<T: Pod>(
        &self,
        routine: &str,
        elements: &mut [T],
        operator: impl Fn(T, T) -> T,
        kind: ReduceKind,
    ) -> Result<()> {
        let append = |left: &mut Vec<T>, right: &[T]| {
            left.iter_mut().zip(right).for_each(|(left, &right)| *left = operator(*left, right));
        };
        let len = elements.len() * element_size::<T>();
        let call = (routine, Tag::of_reduction(kind, len));
        match self.staged::<T, _>(call, WORD + len, |staging| {
            staging.sweep(elements.to_vec(), kind, append)
        })? {
            Some(mut result) => {
                if kind == ReduceKind::Inclusive {
                    append(&mut result, elements);
                }
                elements.copy_from_slice(&result);
            }
            None if kind == ReduceKind::Exclusive => elements.fill(T::zeroed()),
            None => {}
        }
        Ok(())
    }

    /// Replaces every member's `elements` by those of rank `root`. All members give the same length.
    ///
    /// # Panics
    /// If there is no such rank.
    #[track_caller]
    pub fn broadcast_slice<T: Pod>(&self, elements: &mut [T], root: usize) -> Result<()> {
        let _call = inspect::enter_on::<T>("Team::broadcast_slice");
        member(self.core().pe_set(), root);
        let call = (
            "Team::broadcast_slice",
            Tag::new(Kind::Broadcast, size_of_val(elements)).from_root(root),
        );
        let all = self.concatenate(
            call,
            if self.rank() == root { elements } else { &[] },
            elements.len(),
        )?;
        elements.copy_from_slice(&all);
        Ok(())
    }

    /// Returns the members' `part`s, one after the other in rank order. They may differ in length.
    #[track_caller]
    pub fn collect_slice<T: Pod>(&self, part: &[T]) -> Result<Vec<T>> {
        let _call = inspect::enter_on::<T>("Team::collect_slice");
        self.collect_in("Team::collect_slice", part)
    }

    /// Returns each member's `value`, by rank.
    #[track_caller]
    pub fn collect_value<T: Pod>(&self, value: T) -> Result<Vec<T>> {
        let _call = inspect::enter_on::<T>("Team::collect_value");
        self.concatenate(
            ("Team::collect_value", Tag::new(Kind::Fcollect, size_of::<T>())),
            &[value],
            self.size(),
        )
    }

    /// Replaces each element by the combination of that element on all members. All members give the same length.
    #[track_caller]
    pub fn reduce_slice<T: Pod>(
        &self,
        elements: &mut [T],
        operator: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let _call = inspect::enter_on::<T>("Team::reduce_slice");
        self.fold_slice("Team::reduce_slice", elements, operator, ReduceKind::All)
    }

    /// Like [`reduce_slice`](Self::reduce_slice), over the ranks up to and including this one.
    #[track_caller]
    pub fn inclusive_scan_slice<T: Pod>(
        &self,
        elements: &mut [T],
        operator: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let _call = inspect::enter_on::<T>("Team::inclusive_scan_slice");
        self.fold_slice("Team::inclusive_scan_slice", elements, operator, ReduceKind::Inclusive)
    }

    /// Like [`reduce_slice`](Self::reduce_slice), over the ranks below this one. Rank 0 gets zeros.
    #[track_caller]
    pub fn exclusive_scan_slice<T: Pod>(
        &self,
        elements: &mut [T],
        operator: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let _call = inspect::enter_on::<T>("Team::exclusive_scan_slice");
        self.fold_slice("Team::exclusive_scan_slice", elements, operator, ReduceKind::Exclusive)
    }

    /// Sends `parts[j]` to rank `j`, and returns what each rank has sent to this one. The parts may have any lengths.
    ///
    /// Every member talks to every other. In a large team in which most parts are short or empty, a [mailbox](Self::mailboxes) is faster.
    ///
    /// # Panics
    /// Unless there is one part for each member.
    #[track_caller]
    pub fn alltoallv<T: Pod>(&self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        let _call = inspect::enter_on::<T>("Team::alltoallv");
        let (me, size) = (self.rank(), self.size());
        assert!(parts.len() == size, "there are {} parts for {size} PEs", parts.len());
        let parts: Vec<&[u8]> =
            parts.iter().map(|part| bytemuck::cast_slice(part.as_ref())).collect();
        // A member's window starts with the offsets at which its parts start, and the offset of their end.
        let mut bounds = vec![WORD * (size + 1)];
        parts.iter().for_each(|part| bounds.push(bounds[bounds.len() - 1] + part.len()));
        let call = ("Team::alltoallv", Tag::new(Kind::Alltoall, element_size::<T>()));
        self.staged::<T, _>(call, bounds[size], |staging| {
            staging.put(me, 0, bytemuck::cast_slice(&bounds), None)?;
            parts
                .iter()
                .zip(&bounds)
                .try_for_each(|(part, &start)| staging.put(me, start, part, None))?;
            staging.barrier()?;
            // Each member starts with itself, so that they do not all read the same peer at once.
            let ranks = || (me..size).chain(0..me);
            let mut found = vec![[0usize; 2]; size];
            staging.get(
                ranks().zip(&mut found).map(|(rank, found)| (rank, WORD * me, &mut found[..])),
            )?;
            let mut got: Vec<_> = found
                .iter()
                .map(|[start, end]| vec![T::zeroed(); (end - start) / size_of::<T>()])
                .collect();
            staging.get(
                ranks()
                    .zip(&found)
                    .zip(&mut got)
                    .map(|((rank, found), dest)| (rank, found[0], &mut dest[..])),
            )?;
            got.rotate_right(me);
            staging.barrier().map(|()| got)
        })
    }

    /// Makes a team of each set of members that give the same `color`, as `MPI_Comm_split` does. Its ranks are in the order of the `key`s,
    /// and equal keys keep their present order. A member that gives `None` gets `None`. Collective.
    ///
    /// ```
    /// # farside::run(|job| {
    /// let third = job.world().split_by_color(Some(job.pe() % 3), 0)?.expect("it has a colour");
    /// assert_eq!(third.rank(), job.pe() / 3);
    /// # farside::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Also fails if a PE would be in too many teams.
    #[track_caller]
    pub fn split_by_color(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        const ROUTINE: &str = "Team::split_by_color";
        let _call = inspect::enter(ROUTINE);
        let all =
            self.collect_in(ROUTINE, color.map(|color| [color, key, self.rank()]).as_slice())?;
        let mut same: Vec<_> = all.into_iter().filter(|member| Some(member[0]) == color).collect();
        same.sort_unstable();
        let ranks: Vec<_> = same.into_iter().map(|[_, _, rank]| rank).collect();
        Ok(self.core().split_listed(&ranks).in_routine(ROUTINE)?.map(|team| self.child(team)))
    }
}
