//! The window through which a team's collectives pass ordinary memory.
//!
//! Invariant: between two calls no transfer is outstanding, to this member or from it. So a member can drop the window without its peers.

use crate::error::InRoutine;
use crate::panic;
use bytemuck::Pod;
use farside_core::api::limits::MAX_JOB;
use farside_core::api::window::{
    LockType, Members, Opcode, Transfer, Window, WindowMemory, WindowRegistry,
};
use farside_core::api::{Bytes, Error, Offset, ReduceKind, Result, Tag, Team, process};
use std::sync::Arc;

/// A window has at least this many bytes on each member.
const SMALLEST: usize = 64 << 10;
/// If some member needs more than this, the window lasts for one call.
const KEPT: usize = 4 << 20;
/// Notification counter `k` counts the calls in which the child at distance 2^k has its data ready. This one counts the parent's answers.
const FROM_PARENT: usize = MAX_JOB.ilog2() as usize;

/// The process's window registry. If this member returned an error here, its peers would wait for it forever, so a failure ends the job.
pub fn registry(routine: &str) -> &'static WindowRegistry {
    process::engine().ok_or(Error::Forked).and_then(WindowRegistry::of_process).or_end_job(routine)
}

pub struct Staging {
    window: Arc<Window>,
    len: usize,
    /// How many calls of [`Self::sweep`] have begun.
    sweeps: u64,
}

impl Staging {
    /// Runs `work` on a window in which this member has `len` bytes at least. It uses the `kept` window if that is large enough on all
    /// members, and leaves one there for the next call. Collective, and the members must agree on `tag` and on the size of an `element`.
    pub fn with<R>(
        (routine, tag, element): (&str, Tag, usize),
        (team, kept): (&Team, &mut Option<Self>),
        len: usize,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let is_short = kept.as_ref().is_none_or(|kept| kept.len < len);
        // No call on symmetric arrays has this tag.
        let tag = tag.on(Offset::DEVICE, Offset(element as u64));
        let [is_short, most] =
            team.combine(tag, [is_short.into(), len as u64], |a, b| [a[0] | b[0], a[1].max(b[1])])?;
        let is_kept = most <= KEPT as u64;
        let mut staging = match kept.take_if(|_| is_kept).filter(|_| is_short == 0) {
            Some(staging) => staging,
            None => {
                let len =
                    if is_kept { (most as usize).next_power_of_two().max(SMALLEST) } else { len };
                let memory = Ok((WindowMemory::Allocated(len, 8), 1));
                Self {
                    window: Window::create(registry(routine), Members::of_team(team), memory)?,
                    len,
                    sweeps: 0,
                }
            }
        };
        // After a failure from here on, peers might still write to the window, or wait for this member.
        let output =
            staging.open().and_then(|()| panic::guard(|| work(&mut staging))).or_end_job(routine);
        if is_kept {
            *kept = Some(staging);
        }
        Ok(output)
    }

    fn open(&self) -> Result<()> {
        if self.window.counters(self.window.rank())? == 0 {
            self.window.set_counters(FROM_PARENT + 1)?;
            self.window.lock_all(LockType::Unchecked)?;
        }
        Ok(())
    }

    /// Writes `data` at `offset` of a member, and then adds 1 to a `counter` there.
    pub fn put(
        &self,
        rank: usize,
        offset: usize,
        data: &[u8],
        counter: Option<usize>,
    ) -> Result<()> {
        let transfer = Transfer::put((rank, offset), Bytes::of(data));
        // SAFETY: the flush follows at once.
        let outcome = unsafe { self.window.start_transfer(&transfer, counter) };
        outcome.and(self.window.flush(Some(rank)))
    }

    /// Fills each buffer from its rank and offset, all at once.
    pub fn get<'a, T: Pod>(
        &self,
        parts: impl IntoIterator<Item = (usize, usize, &'a mut [T])>,
    ) -> Result<()> {
        let outcome = parts.into_iter().filter(|part| !part.2.is_empty()).try_for_each(
            |(rank, offset, dest)| {
                let dest = Bytes::of_mut(dest);
                let transfer =
                    Transfer::contiguous(Opcode::Get, (rank, offset), dest.len(), None, Some(dest));
                // SAFETY: the buffer is borrowed until after the flush below.
                unsafe { self.window.start_transfer(&transfer, None) }
            },
        );
        outcome.and(self.window.flush(None))
    }

    pub fn barrier(&self) -> Result<()> {
        self.window.barrier()
    }

    /// Writes a length and then `elements`.
    fn put_vec<T: Pod>(&self, rank: usize, elements: &[T], counter: Option<usize>) -> Result<()> {
        self.put(
            rank,
            0,
            &[&elements.len().to_ne_bytes(), bytemuck::cast_slice(elements)].concat(),
            counter,
        )
    }

    fn get_vec<T: Pod>(&self, rank: usize) -> Result<Vec<T>> {
        let mut len = [0usize];
        self.get([(rank, 0, &mut len[..])])?;
        let mut elements = vec![T::zeroed(); len[0]];
        self.get([(rank, size_of::<usize>(), &mut elements[..])]).map(|()| elements)
    }

    /// Combines the members' vectors in rank order, up a binomial tree and down again. It returns the combination of all, or else of
    /// those of the lower ranks, which rank 0 does not have. `append` adds its second argument to its first. A member's window must hold
    /// a word and the longest vector.
    ///
    /// Both messages between a parent and a child lie in the child's window. The parent has read the first before it writes the second.
    pub fn sweep<T: Pod>(
        &mut self,
        mut partial: Vec<T>,
        kind: ReduceKind,
        append: impl Fn(&mut Vec<T>, &[T]),
    ) -> Result<Option<Vec<T>>> {
        let (rank, size, is_scan) =
            (self.window.rank(), self.window.size(), kind != ReduceKind::All);
        self.sweeps += 1;
        // Each child, and in a scan the combination of the ranks from this one up to that child.
        let mut children = Vec::new();
        for level in (0..).take_while(|level| rank & 1 << level == 0 && rank + (1 << level) < size)
        {
            let child = rank + (1 << level);
            children.push((child, is_scan.then(|| partial.clone())));
            self.window.await_notifications(level, self.sweeps)?;
            append(&mut partial, &self.get_vec(child)?);
        }
        let result = if rank == 0 {
            (!is_scan).then_some(partial)
        } else {
            self.put_vec(rank, &partial, None)?;
            self.put(rank & (rank - 1), 0, &[], Some(rank.trailing_zeros() as usize))?;
            self.window.await_notifications(FROM_PARENT, self.sweeps)?;
            Some(self.get_vec(rank)?)
        };
        for (child, before_child) in children.into_iter().rev() {
            let answer = match (result.clone(), before_child) {
                (Some(mut lower), Some(nearer)) => {
                    append(&mut lower, &nearer);
                    lower
                }
                (lower, nearer) => lower.or(nearer).unwrap_or_default(),
            };
            self.put_vec(child, &answer, Some(FROM_PARENT))?;
        }
        Ok(result)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // A forked child shares the window's memory with its parent, which is still using it.
        if !process::is_forked() {
            // SAFETY: the module's invariant.
            unsafe { self.window.abandon() }
        }
    }
}
