//! The memory that a rank has attached to a dynamic window, or made memory handles of. Peers on the
//! rank's node look both up without the rank's help.
//!
//! Each attachment or handle has an entry in the pool, which never moves. Attachments form a treap
//! ordered by address. Only its owner changes the treap, under a sequence lock: a reader starts
//! again if the version has changed meanwhile. A handle consists of its entry's number and a random
//! token. Transfers that use the handle are counted in the entry, and the owner's revocation waits
//! until that count is 0.

use super::control::{ControlBlock, ControlWord, words};
use crate::error::{Error, Fault, Result};
use crate::memory::pool::{Pool, PoolOffset};
use crate::progress::waiter::pause;
use crate::sync::atomic::{AtomicU64, Ordering::*, fence};
use std::collections::HashMap;
use std::ops::Range;

/// A contiguous range of one PE's memory, at its address in that PE's process.
#[derive(Clone, Copy)]
pub struct Extent {
    pub address: usize,
    pub len: usize,
    /// Where the range is in the pool, or [`PoolOffset::PRIVATE`] if it is outside the pool.
    pub pool_offset: PoolOffset,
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

/// Identifies a memory handle: the number of its entry (from 1 on), and its token. The token is
/// also the id of the handle's region.
#[derive(Clone, Copy)]
pub struct HandleKey(pub u64, pub u64);

type AttachmentEntry = [AtomicU64; 8];
const TOKEN: usize = 0;
const USERS: usize = 1;
const ADDRESS: usize = 2;
const LEN: usize = 3;
const POOL_OFFSET: usize = 4;
const PRIORITY: usize = 5;
const LEFT: usize = 6;
const RIGHT: usize = 7;

/// Entries are allocated in segments. The first has 64 entries, and each later one twice as many as
/// the one before.
const SEGMENTS: usize = 26;

/// The segment that holds entry `number`, and the entry's index in that segment.
fn segment_of(number: u64) -> (usize, usize) {
    let position = number.saturating_add(63) as usize;
    (position.ilog2() as usize - 6, position - (1 << position.ilog2()))
}

fn segment_len(segment: usize) -> usize {
    size_of::<AttachmentEntry>() * (64 << segment)
}

fn extent_of(entry: &AttachmentEntry) -> Extent {
    let [address, len, pool_offset] =
        [ADDRESS, LEN, POOL_OFFSET].map(|field| entry[field].load(Relaxed) as usize);
    Extent { address, len, pool_offset: PoolOffset(pool_offset) }
}

/// Keeps a handle from being revoked, and so keeps its memory valid, until it is dropped.
pub struct HandlePin(&'static AttachmentEntry);

impl Drop for HandlePin {
    fn drop(&mut self) {
        self.0[USERS].fetch_sub(1, Release); // Pairs with the load in `AttachmentTable::revoke`.
    }
}

/// Read access to the attachments and handles of one rank of this node.
#[derive(Clone, Copy)]
pub struct Attachments<'a>(pub ControlBlock, pub &'a Pool);

impl Attachments<'_> {
    #[inline]
    fn entry(self, number: u64) -> Option<&'static AttachmentEntry> {
        let (segment, index) =
            (number > 0).then(|| segment_of(number)).filter(|found| found.0 < SEGMENTS)?;
        // Pairs with the store in `AttachmentTable::allocate_entry`.
        let pool_offset =
            Some(PoolOffset(self.0.word(ControlWord::segment(segment)).load(Acquire) as usize));
        let bytes = self.1.view(
            pool_offset.filter(|&pool_offset| pool_offset != PoolOffset::PRIVATE)?,
            segment_len(segment),
        );
        words(bytes.ok()?).as_chunks().0.get(index)
    }

    #[inline]
    fn child(self, link: &AtomicU64) -> Option<&'static AttachmentEntry> {
        self.entry(link.load(Relaxed))
    }

    /// The attachment with the highest start that is at most `address`.
    #[inline]
    fn floor(self, address: usize) -> Option<Extent> {
        let version = self.0.word(ControlWord::VERSION);
        let mut tries = 0;
        loop {
            // Pairs with the last store in `AttachmentTable::edit_tree`.
            let before = version.load(Acquire);
            let mut link = self.0.word(ControlWord::ROOT);
            let mut found = None;
            while let Some(entry) = self
                .child(link)
                .filter(|_| version.load(Relaxed) == before && before.is_multiple_of(2))
            {
                let is_below = entry[ADDRESS].load(Relaxed) as usize <= address;
                (link, found) =
                    if is_below { (&entry[RIGHT], Some(entry)) } else { (&entry[LEFT], found) };
            }
            let found = found.map(extent_of);
            fence(Acquire); // Pairs with the fence in `AttachmentTable::edit_tree`.
            if before.is_multiple_of(2) && version.load(Relaxed) == before {
                return found;
            }
            pause(&mut tries);
        }
    }

    /// The attachment that holds the byte at `address`.
    #[inline]
    pub fn find(self, address: usize) -> Option<Extent> {
        self.floor(address).filter(|attachment| address < attachment.end())
    }

    /// Pins a handle and returns its memory, unless the handle has been revoked.
    pub fn pin(self, HandleKey(number, token): HandleKey) -> Option<(Extent, HandlePin)> {
        let entry = self.entry(number)?;
        // Either `AttachmentTable::revoke` sees this increment, or the load below sees that the
        // token has been cleared.
        entry[USERS].fetch_add(1, SeqCst);
        let pin = HandlePin(entry);
        (token != 0 && entry[TOKEN].load(SeqCst) == token).then(|| (extent_of(entry), pin))
    }
}

/// The private state with which a rank changes its own attachments and handles.
#[derive(Default)]
pub struct AttachmentTable {
    used: u64,
    vacant: Vec<u64>,
    pub segments: Vec<PoolOffset>,
    /// How many attachments of 0 bytes each address has. These have no entries.
    empty: HashMap<usize, usize>,
}

impl AttachmentTable {
    /// Takes an unused entry, and fills in `extent`.
    fn allocate_entry(
        &mut self,
        attachments: Attachments,
        extent: Extent,
    ) -> Result<(u64, &'static AttachmentEntry)> {
        let (segment, _) = segment_of(self.used + 1);
        if self.vacant.is_empty() && segment == self.segments.len() && segment < SEGMENTS {
            let (pool_offset, bytes) =
                attachments.1.allocate(segment_len(segment), size_of::<AttachmentEntry>())?;
            bytes.zero();
            self.segments.push(pool_offset);
            attachments.0.word(ControlWord::segment(segment)).store(pool_offset.0 as u64, Release);
        }
        let number = self.vacant.pop().unwrap_or(self.used + 1);
        let entry =
            attachments.entry(number).ok_or(Error::PoolExhausted(size_of::<AttachmentEntry>()))?;
        self.used = self.used.max(number);
        for (field, value) in
            [(ADDRESS, extent.address), (LEN, extent.len), (POOL_OFFSET, extent.pool_offset.0)]
        {
            entry[field].store(value as u64, Relaxed);
        }
        Ok((number, entry))
    }

    /// Runs `work` as the writer of the sequence lock.
    fn edit_tree<T>(control: ControlBlock, work: impl FnOnce() -> T) -> T {
        let version = control.word(ControlWord::VERSION);
        let before = version.fetch_add(1, Relaxed);
        fence(Release);
        let outcome = work();
        version.store(before + 2, Release);
        outcome
    }

    pub fn attach(&mut self, attachments: Attachments, extent: Extent) -> Result<()> {
        let Extent { address, len, .. } = extent;
        if len == 0 {
            *self.empty.entry(address).or_default() += 1;
            return Ok(());
        }
        if let Some(other) =
            attachments.floor(extent.end() - 1).filter(|other| other.end() > address)
        {
            let (others, at) = (other.len, other.address);
            return Err(Fault::Attach.of(format_args!(
                "{len} bytes at {address:#x} overlap the {others} that are attached at {at:#x}"
            )));
        }
        let is_below = |entry: &AttachmentEntry| (entry[ADDRESS].load(Relaxed) as usize) < address;
        Self::edit_tree(attachments.0, || {
            let (number, new) = self.allocate_entry(attachments, extent)?;
            let priority = fastrand::u64(..);
            let mut link = attachments.0.word(ControlWord::ROOT);
            while let Some(entry) =
                attachments.child(link).filter(|entry| entry[PRIORITY].load(Relaxed) > priority)
            {
                link = &entry[if is_below(entry) { RIGHT } else { LEFT }];
            }
            // The new entry replaces a subtree, which is split by address into its two children.
            let mut rest = link.swap(number, Relaxed);
            let mut sides = [&new[LEFT], &new[RIGHT]];
            while let Some(entry) = attachments.entry(rest) {
                let (side, onward) = if is_below(entry) { (0, RIGHT) } else { (1, LEFT) };
                std::mem::replace(&mut sides[side], &entry[onward]).store(rest, Relaxed);
                rest = entry[onward].load(Relaxed);
            }
            sides.iter().for_each(|side| side.store(0, Relaxed));
            new[PRIORITY].store(priority, Relaxed);
            Ok(())
        })
    }

    /// Returns the attachment's length.
    pub fn detach(&mut self, attachments: Attachments, address: usize) -> Result<usize> {
        if let Some(count) = self.empty.remove(&address) {
            self.empty.extend((count > 1).then_some((address, count - 1)));
            return Ok(0);
        }
        let mut link = attachments.0.word(ControlWord::ROOT);
        let removed = loop {
            let missing =
                || Fault::Attach.of(format_args!("no region is attached at {address:#x}"));
            let entry = attachments.child(link).ok_or_else(missing)?;
            match (entry[ADDRESS].load(Relaxed) as usize).cmp(&address) {
                std::cmp::Ordering::Equal => break entry,
                order => link = &entry[if order.is_lt() { RIGHT } else { LEFT }],
            }
        };
        self.vacant.push(link.load(Relaxed));
        Self::edit_tree(attachments.0, || {
            let mut sides = [LEFT, RIGHT].map(|side| removed[side].load(Relaxed));
            while let [Some(left), Some(right)] = sides.map(|number| attachments.entry(number)) {
                let is_left_higher = left[PRIORITY].load(Relaxed) > right[PRIORITY].load(Relaxed);
                let (side, inner) =
                    if is_left_higher { (0, &left[RIGHT]) } else { (1, &right[LEFT]) };
                link.store(sides[side], Relaxed);
                (link, sides[side]) = (inner, inner.load(Relaxed));
            }
            link.store(sides[0] | sides[1], Relaxed);
        });
        Ok(extent_of(removed).len)
    }

    /// Makes a handle's entry. `token` is random, and is not 0.
    pub fn grant(
        &mut self,
        attachments: Attachments,
        extent: Extent,
        token: u64,
    ) -> Result<HandleKey> {
        let (number, entry) = self.allocate_entry(attachments, extent)?;
        entry[TOKEN].store(token, SeqCst);
        Ok(HandleKey(number, token))
    }

    /// Revokes a handle, and returns whether it was live. No peer touches its memory afterwards.
    pub fn revoke(
        &mut self,
        attachments: Attachments,
        HandleKey(number, token): HandleKey,
    ) -> bool {
        let is_live = |entry: &&AttachmentEntry| {
            token != 0 && entry[TOKEN].compare_exchange(token, 0, SeqCst, SeqCst).is_ok()
        };
        let Some(entry) = attachments.entry(number).filter(is_live) else { return false };
        let mut tries = 0;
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
        let attachments = Attachments(
            ControlBlock::new(pool.allocate(ControlBlock::len(1), 128).unwrap().1),
            &pool,
        );
        let mut table = AttachmentTable::default();
        let mut map = BTreeMap::new();
        let mut random = fastrand::Rng::with_seed(12);
        let extent = |address, len| Extent { address, len, pool_offset: PoolOffset::PRIVATE };
        table.attach(attachments, extent(5000, 1)).unwrap();
        map.insert(5000, 5001);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for _ in 0..100_000 {
                    let (at, len) = (random.usize(..10_000), random.usize(1..9));
                    if at != 5000 && map.remove(&at).is_some() {
                        table.detach(attachments, at).unwrap();
                    } else if map.range(..at + len).next_back().is_none_or(|(_, &end)| end <= at) {
                        assert!(table.detach(attachments, at).is_err());
                        table.attach(attachments, extent(at, len)).unwrap();
                        map.insert(at, at + len);
                    } else {
                        assert!(table.attach(attachments, extent(at, len)).is_err());
                    }
                    let probe = random.usize(..10_000);
                    let holder = map.range(..=probe).next_back().filter(|(_, end)| probe < **end);
                    assert_eq!(
                        attachments.find(probe).map(|found| found.address),
                        holder.map(|(&start, _)| start)
                    );
                }
            });
            while !writer.is_finished() {
                assert_eq!(attachments.find(5000).map(|found| found.len), Some(1));
            }
        });
    }
}
