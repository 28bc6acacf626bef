//! The node's table of the sites of recorded accesses, so that any PE can name both sides of a race.

use crate::error::Result;
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::kernel::hash::digest;
use crate::os::file::SharedFile;
use bytemuck::{Pod, Zeroable};

const CAPACITY: usize = 1 << 14;
type SiteText = Text<256>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Table {
    /// The index of the latest site. Index 0 stands for all that did not fit.
    latest: u16,
    /// A hash table of the indices, with linear probing.
    buckets: [u16; 2 * CAPACITY],
    texts: [SiteText; CAPACITY],
}

pub struct SiteTable(SharedMutexes);

impl SiteTable {
    pub fn new(file: &SharedFile) -> Result<Self> {
        SharedMutexes::map(file, 1, size_of::<Table>()).map(Self)
    }

    /// The index of the site that has this text.
    pub fn index_of(&self, text: &str) -> u16 {
        let (mut bucket, text) = (digest(text) as usize, SiteText::new(text));
        self.0.with(0, |mut contents| {
            let Table { latest, buckets, texts } = contents.one();
            loop {
                bucket = (bucket + 1) % buckets.len();
                match buckets[bucket] {
                    0 if usize::from(*latest) + 1 == CAPACITY => return 0,
                    0 => {
                        *latest += 1;
                        (buckets[bucket], texts[usize::from(*latest)]) = (*latest, text);
                        return *latest;
                    }
                    index if texts[usize::from(index)] == text => return index,
                    _ => {}
                }
            }
        })
    }

    pub fn text(&self, index: u16) -> String {
        let text = self.0.with(0, |mut contents| contents.one::<Table>().texts[usize::from(index)]);
        if text.is_empty() { "some routine".into() } else { text.to_string() }
    }
}
