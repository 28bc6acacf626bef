//! Finding members that make different collective calls.

use crate::error::Result;
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::os::file::SharedFile;
use crate::pe::{Pe, PeSet};
use bytemuck::{Pod, Zeroable};

type Description = Text<384>;

/// Gives the least and the greatest of the words that the members bring. It is a barrier.
pub type Extremes<'a> = &'a dyn Fn(u64) -> Result<[u64; 2]>;

fn differ((pe, call): (Pe, Description), (other, others_call): (Pe, Description)) -> String {
    format!(
        "the PEs are in different collective calls\n  {pe} is in {call}\n  {other} is in {others_call}\n  \
         A team's PEs must make the same calls in the same order, with the same root, type and count."
    )
}

/// Compares the `digest`s of a blocking call. If they differ, every member gets the same explanation.
pub fn compare(
    (shape, rank): (PeSet, usize),
    digest: u64,
    describe: impl Fn() -> String,
    extremes: Extremes,
) -> Result<Option<String>> {
    let ends = extremes(digest << 16 | rank as u64)?;
    if ends[0] >> 16 == ends[1] >> 16 {
        return Ok(None);
    }
    let mine: [u64; size_of::<Description>() / 8] = bytemuck::cast(Description::new(&describe()));
    let fetch = |owner: usize| {
        let mut words = mine.map(|word| if rank == owner { word } else { 0 });
        words
            .iter_mut()
            .try_for_each(|word| extremes(*word).map(|[_, greatest]| *word = greatest))?;
        Ok((shape.pe(owner), bytemuck::cast(words)))
    };
    let [a, b] = ends.map(|end| usize::from(end as u16));
    Ok(Some(differ(fetch(a.min(b))?, fetch(a.max(b))?)))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    key: u64,
    digest: u64,
    pe: u64,
    call: Description,
}

/// The recent nonblocking calls of a node, as their first members described them. These calls must not
/// wait for each other to start.
pub struct Register(SharedMutexes);

const ENTRIES: usize = 1 << 10;

impl Register {
    pub fn new(file: &SharedFile) -> Result<Self> {
        SharedMutexes::map(file, ENTRIES, size_of::<Entry>()).map(Self)
    }

    /// Compares a member's `digest` of the call that `key` names with the first one's.
    pub fn enter(
        &self,
        key: u64,
        pe: Pe,
        digest: u64,
        describe: impl Fn() -> String,
    ) -> Option<String> {
        self.0.with(key as usize % ENTRIES, |mut contents| {
            let (entry, call): (&mut Entry, _) = (contents.one(), || Description::new(&describe()));
            if entry.key != key || entry.pe == pe.0 as u64 {
                *entry = Entry { key, digest, pe: pe.0 as u64, call: call() };
            }
            (entry.digest != digest)
                .then(|| differ((Pe(entry.pe as usize), entry.call), (pe, call())))
        })
    }
}
