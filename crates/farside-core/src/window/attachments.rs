//! The regions that a rank has attached or made handles of. Peers on its node look them up by themselves.
//!
//! Entries lie in the pool and never move. Attached regions form a treap by address, which only its owner
//! changes; a reader starts again if the version has changed meanwhile. A handle names its entry and a
//! random token. Its user is counted in the entry, and its owner ends it only once none is left.

use super::control::{Control, Word, words};
use crate::error::{Error, Fault, Result};
use crate::memory::pool::{Pool, PoolOffset};
use crate::progress::waiter::pause;
use crate::sync::atomic::{AtomicU64, Ordering::*, fence};
use std::collections::HashMap;
use std::ops::Range;

/// Bytes of one PE, at the address that it knows them by.
#[derive(Clone, Copy)]
pub struct Extent {
    pub address: usize,
    pub len: usize,
    pub place: PoolOffset,
}

impl Extent {
    #[inline]
    pub fn end(&self) -> usize {
        self.address + self.len
    }

    #[inline]
    pub fn holds(&self, addresses: &Range<isize>) -> bool {
        self.address as isize <= addresses.start && addresses.end <= self.end() as isize
    }
}

/// An entry's number, from 1 on, and its token. The token is also the handle's id in the region table.
#[derive(Clone, Copy)]
pub struct Key(pub u64, pub u64);

type Entry = [AtomicU64; 8];
const TOKEN: usize = 0;
const USERS: usize = 1;
const ADDRESS: usize = 2;
const LEN: usize = 3;
const PLACE: usize = 4;
const PRIORITY: usize = 5;
const LEFT: usize = 6;
const RIGHT: usize = 7;

/// The first segment has 64 entries, and each other twice as many as the last.
const SEGMENTS: usize = 26;

fn segment_of(number: u64) -> (usize, usize) {
    let place = number.saturating_add(63) as usize;
    (place.ilog2() as usize - 6, place - (1 << place.ilog2()))
}

fn segment_len(segment: usize) -> usize {
    size_of::<Entry>() * (64 << segment)
}

fn extent_of(entry: &Entry) -> Extent {
    let [address, len, place] =
        [ADDRESS, LEN, PLACE].map(|field| entry[field].load(Relaxed) as usize);
    Extent { address, len, place: PoolOffset(place) }
}

/// Keeps a handle's memory in place.
pub struct Pin(&'static Entry);

impl Drop for Pin {
    fn drop(&mut self) {
        self.0[USERS].fetch_sub(1, Release); // Pairs with the load in `AttachmentTable::revoke`.
    }
}

/// The regions of one rank of this node.
#[derive(Clone, Copy)]
pub struct Attachments<'a>(pub Control, pub &'a Pool);

impl Attachments<'_> {
    #[inline]
    fn entry(self, number: u64) -> Option<&'static Entry> {
        let (segment, index) =
            (number > 0).then(|| segment_of(number)).filter(|found| found.0 < SEGMENTS)?;
        // Pairs with the store in `AttachmentTable::vacancy`.
        let place = Some(PoolOffset(self.0.word(Word::segment(segment)).load(Acquire) as usize));
        let bytes =
            self.1.view(place.filter(|&place| place != PoolOffset::PRIVATE)?, segment_len(segment));
        words(bytes.ok()?).as_chunks().0.get(index)
    }

    #[inline]
    fn child(self, link: &AtomicU64) -> Option<&'static Entry> {
        self.entry(link.load(Relaxed))
    }

    /// The last attached region that starts no higher than `address`.
    #[inline]
    fn floor(self, address: usize) -> Option<Extent> {
        let (version, mut tries) = (self.0.word(Word::VERSION), 0);
        loop {
            let before = version.load(Acquire); // Pairs with the second store in `AttachmentTable::change`.
            let (mut link, mut found) = (self.0.word(Word::ROOT), None);
            while let Some(entry) =
                self.child(link).filter(|_| version.load(Relaxed) == before && before % 2 == 0)
            {
                let is_below = entry[ADDRESS].load(Relaxed) as usize <= address;
                (link, found) =
                    if is_below { (&entry[RIGHT], Some(entry)) } else { (&entry[LEFT], found) };
            }
            let found = found.map(extent_of);
            fence(Acquire); // Pairs with the fence in `AttachmentTable::change`.
            if before % 2 == 0 && version.load(Relaxed) == before {
                return found;
            }
            pause(&mut tries);
        }
    }

    /// The attached region that holds the byte at `address`.
    #[inline]
    pub fn find(self, address: usize) -> Option<Extent> {
        self.floor(address).filter(|region| address < region.end())
    }

    /// The memory of a handle, unless that has been released.
    pub fn pin(self, Key(number, token): Key) -> Option<(Extent, Pin)> {
        let entry = self.entry(number)?;
        // Either `AttachmentTable::revoke` sees this user, or the token is seen to be gone.
        entry[USERS].fetch_add(1, SeqCst);
        let pin = Pin(entry);
        (token != 0 && entry[TOKEN].load(SeqCst) == token).then(|| (extent_of(entry), pin))
    }
}

/// What the owner keeps in order to change its regions.
#[derive(Default)]
pub struct AttachmentTable {
    used: u64,
    vacant: Vec<u64>,
    pub segments: Vec<PoolOffset>,
    /// How often each address is attached with no bytes.
    empty: HashMap<usize, usize>,
}

impl AttachmentTable {
    fn vacancy(&mut self, regions: Attachments, extent: Extent) -> Result<(u64, &'static Entry)> {
        let (segment, _) = segment_of(self.used + 1);
        if self.vacant.is_empty() && segment == self.segments.len() && segment < SEGMENTS {
            let (place, bytes) = regions.1.allocate(segment_len(segment), size_of::<Entry>())?;
            bytes.zero();
            self.segments.push(place);
            regions.0.word(Word::segment(segment)).store(place.0 as u64, Release);
        }
        let number = self.vacant.pop().unwrap_or(self.used + 1);
        let entry = regions.entry(number).ok_or(Error::PoolExhausted(size_of::<Entry>()))?;
        self.used = self.used.max(number);
        for (field, value) in
            [(ADDRESS, extent.address), (LEN, extent.len), (PLACE, extent.place.0)]
        {
            entry[field].store(value as u64, Relaxed);
        }
        Ok((number, entry))
    }

    fn change<T>(control: Control, work: impl FnOnce() -> T) -> T {
        let version = control.word(Word::VERSION);
        let before = version.fetch_add(1, Relaxed);
        fence(Release);
        let outcome = work();
        version.store(before + 2, Release);
        outcome
    }

    pub fn attach(&mut self, regions: Attachments, extent: Extent) -> Result<()> {
        let Extent { address, len, .. } = extent;
        if len == 0 {
            *self.empty.entry(address).or_default() += 1;
            return Ok(());
        }
        if let Some(other) = regions.floor(extent.end() - 1).filter(|other| other.end() > address) {
            let (others, at) = (other.len, other.address);
            return Err(Fault::Attach.of(format_args!(
                "{len} bytes at {address:#x} overlap the {others} that are attached at {at:#x}"
            )));
        }
        let is_below = |entry: &Entry| (entry[ADDRESS].load(Relaxed) as usize) < address;
        Self::change(regions.0, || {
            let ((number, new), priority) = (self.vacancy(regions, extent)?, fastrand::u64(..));
            let mut link = regions.0.word(Word::ROOT);
            while let Some(entry) =
                regions.child(link).filter(|entry| entry[PRIORITY].load(Relaxed) > priority)
            {
                link = &entry[if is_below(entry) { RIGHT } else { LEFT }];
            }
            // The subtree whose place it takes is split between its two sides.
            let (mut rest, mut sides) = (link.swap(number, Relaxed), [&new[LEFT], &new[RIGHT]]);
            while let Some(entry) = regions.entry(rest) {
                let (side, onward) = if is_below(entry) { (0, RIGHT) } else { (1, LEFT) };
                std::mem::replace(&mut sides[side], &entry[onward]).store(rest, Relaxed);
                rest = entry[onward].load(Relaxed);
            }
            sides.iter().for_each(|side| side.store(0, Relaxed));
            new[PRIORITY].store(priority, Relaxed);
            Ok(())
        })
    }

    pub fn detach(&mut self, regions: Attachments, address: usize) -> Result<()> {
        if let Some(count) = self.empty.remove(&address) {
            self.empty.extend((count > 1).then_some((address, count - 1)));
            return Ok(());
        }
        let mut link = regions.0.word(Word::ROOT);
        let gone = loop {
            let missing =
                || Fault::Attach.of(format_args!("no region is attached at {address:#x}"));
            let entry = regions.child(link).ok_or_else(missing)?;
            match (entry[ADDRESS].load(Relaxed) as usize).cmp(&address) {
                std::cmp::Ordering::Equal => break entry,
                order => link = &entry[if order.is_lt() { RIGHT } else { LEFT }],
            }
        };
        self.vacant.push(link.load(Relaxed));
        Self::change(regions.0, || {
            let mut sides = [LEFT, RIGHT].map(|side| gone[side].load(Relaxed));
            while let [Some(left), Some(right)] = sides.map(|number| regions.entry(number)) {
                let is_left_higher = left[PRIORITY].load(Relaxed) > right[PRIORITY].load(Relaxed);
                let (side, inner) =
                    if is_left_higher { (0, &left[RIGHT]) } else { (1, &right[LEFT]) };
                link.store(sides[side], Relaxed);
                (link, sides[side]) = (inner, inner.load(Relaxed));
            }
            link.store(sides[0] | sides[1], Relaxed);
        });
        Ok(())
    }

    /// Makes a handle's entry. `token` is random, and is not 0.
    pub fn grant(&mut self, regions: Attachments, extent: Extent, token: u64) -> Result<Key> {
        let (number, entry) = self.vacancy(regions, extent)?;
        entry[TOKEN].store(token, SeqCst);
        Ok(Key(number, token))
    }

    /// Ends it, and returns whether it was live. No peer touches its memory afterwards.
    pub fn revoke(&mut self, regions: Attachments, Key(number, token): Key) -> bool {
        let is_live = |entry: &&Entry| {
            token != 0 && entry[TOKEN].compare_exchange(token, 0, SeqCst, SeqCst).is_ok()
        };
        let (Some(entry), mut tries) = (regions.entry(number).filter(is_live), 0) else {
            return false;
        };
        while entry[USERS].load(SeqCst) != 0 {
            pause(&mut tries);
        }
        self.vacant.push(number);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::file::SharedFile;
    use crate::pe::Locality;
    use std::collections::BTreeMap;

    #[test]
    fn random_changes_match_a_map_while_a_reader_looks() {
        let pool = Pool::new(SharedFile::create().unwrap().into(), Locality::alone()).unwrap();
        let regions =
            Attachments(Control::new(pool.allocate(Control::len(1), 128).unwrap().1), &pool);
        let (mut book, mut map, mut random) =
            (AttachmentTable::default(), BTreeMap::new(), fastrand::Rng::with_seed(12));
        let extent = |address, len| Extent { address, len, place: PoolOffset::PRIVATE };
        book.attach(regions, extent(5000, 1)).unwrap();
        map.insert(5000, 5001);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for _ in 0..100_000 {
                    let (at, len) = (random.usize(..10_000), random.usize(1..9));
                    if at != 5000 && map.remove(&at).is_some() {
                        book.detach(regions, at).unwrap();
                    } else if map.range(..at + len).next_back().is_none_or(|(_, &end)| end <= at) {
                        assert!(book.detach(regions, at).is_err());
                        book.attach(regions, extent(at, len)).unwrap();
                        map.insert(at, at + len);
                    } else {
                        assert!(book.attach(regions, extent(at, len)).is_err());
                    }
                    let probe = random.usize(..10_000);
                    let holder = map.range(..=probe).next_back().filter(|(_, end)| probe < **end);
                    assert_eq!(
                        regions.find(probe).map(|found| found.address),
                        holder.map(|(&start, _)| start)
                    );
                }
            });
            while !writer.is_finished() {
                assert_eq!(regions.find(5000).map(|found| found.len), Some(1));
            }
        });
    }
}
