//! Finding members that make different collective calls.

use crate::error::Result;
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::limits::MAX_JOB;
use crate::os::file::SharedFile;
use crate::pe::{Pe, PeSet};
use bytemuck::{Pod, Zeroable};

type CallDescription = Text<384>;

/// Returns the minimum and the maximum of the words that the members pass. It is also a barrier.
pub type Extremes<'a> = &'a dyn Fn(u64) -> Result<[u64; 2]>;

fn explain_mismatch(
    (pe, call): (Pe, CallDescription),
    (other, others_call): (Pe, CallDescription),
) -> String {
    format!(
        "the PEs are in different collective calls\n  {pe} is in {call}\n  {other} is in {others_call}\n  \
         A team's PEs must make the same calls in the same order, with the same root, type and count."
    )
}

/// Compares the members' `digest`s of a blocking call. If they differ, every member returns the
/// same explanation.
pub fn compare(
    (pe_set, rank): (&PeSet, usize),
    digest: u64,
    describe: impl Fn() -> String,
    extremes: Extremes,
) -> Result<Option<String>> {
    const RANK_BITS: u32 = MAX_JOB.ilog2();
    let min_max = extremes(digest << RANK_BITS | rank as u64)?;
    if min_max[0] >> RANK_BITS == min_max[1] >> RANK_BITS {
        return Ok(None);
    }
    let mine: [u64; size_of::<CallDescription>() / 8] =
        bytemuck::cast(CallDescription::new(&describe()));
    // Broadcasts a description word by word, as the maximum of the owner's word and zeros.
    let fetch = |owner: usize| {
        let mut words = mine.map(|word| if rank == owner { word } else { 0 });
        words
            .iter_mut()
            .try_for_each(|word| extremes(*word).map(|[_, greatest]| *word = greatest))?;
        Ok((pe_set.pe(owner), bytemuck::cast(words)))
    };
    let [a, b] = min_max.map(|end| end as usize % MAX_JOB);
    Ok(Some(explain_mismatch(fetch(a.min(b))?, fetch(a.max(b))?)))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RecentCall {
    key: u64,
    digest: u64,
    pe: u64,
    call: CallDescription,
}

/// The recent nonblocking collective calls on a node, each as described by the first member to
/// start it. They are compared through this table because starting such a call must not wait for
/// the other members.
pub struct RecentCalls(SharedMutexes);

const ENTRIES: usize = 1 << 10;

impl RecentCalls {
    pub fn new(file: &SharedFile) -> Result<Self> {
        SharedMutexes::map(file, ENTRIES, size_of::<RecentCall>()).map(Self)
    }

    /// Compares a member's `digest` of the call that `key` identifies with that of the first member
    /// to start it. Returns an explanation if they differ.
    pub fn enter(
        &self,
        key: u64,
        pe: Pe,
        digest: u64,
        describe: impl Fn() -> String,
    ) -> Option<String> {
        self.0.with(key as usize % ENTRIES, |mut contents| {
            let entry: &mut RecentCall = contents.one();
            let call = || CallDescription::new(&describe());
            if entry.key != key || entry.pe == pe.0 as u64 {
                *entry = RecentCall { key, digest, pe: pe.0 as u64, call: call() };
            }
            (entry.digest != digest)
                .then(|| explain_mismatch((Pe(entry.pe as usize), entry.call), (pe, call())))
        })
    }
}
