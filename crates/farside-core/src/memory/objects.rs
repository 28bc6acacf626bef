//! The program's symmetric objects, as the checker knows them: their exact bounds, and their names.

use crate::error::{Error, Fatal};
use crate::os::executable;
use crate::os::symbols::Symbols;
use crate::site::Site;
use crate::sync::lock;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};

#[derive(Clone, Copy)]
struct Block {
    len: usize,
    allocated_at: &'static Site,
    freed: Option<&'static Site>,
}

/// The blocks of one PE's heap, and its static variables.
pub struct Objects {
    /// The blocks by address. A freed block stays listed until its addresses are allocated again.
    blocks: Mutex<BTreeMap<usize, Block>>,
    /// Changes whenever `blocks` does. No two tables have the same version, unless they are empty.
    version: AtomicUsize,
    fatal: Fatal,
}

impl Objects {
    /// An empty table. An access outside an object will be reported through `fatal`.
    pub fn new(fatal: Fatal) -> Self {
        Self { blocks: Mutex::default(), version: 0.into(), fatal }
    }

    /// The blocks, for a change.
    fn blocks(&self) -> MutexGuard<'_, BTreeMap<usize, Block>> {
        static VERSIONS: AtomicUsize = AtomicUsize::new(1);
        let blocks = lock(&self.blocks);
        self.version.store(VERSIONS.fetch_add(1, Relaxed), Relaxed);
        blocks
    }

    #[inline]
    fn block_before(&self, address: usize) -> Option<(usize, Block)> {
        // A loop usually stays in one block.
        thread_local!(static LATEST: Cell<Option<(usize, usize, Block)>> = const { Cell::new(None) });
        let version = self.version.load(Relaxed);
        let is_it = |(then, start, block): &(_, _, Block)| {
            *then == version && address.wrapping_sub(*start) < block.len
        };
        if let Some((_, start, block)) = LATEST.get().filter(is_it) {
            return Some((start, block));
        }
        let (&start, &block) = lock(&self.blocks).range(..=address).next_back()?;
        LATEST.set(Some((version, start, block)));
        Some((start, block))
    }

    fn refuse(&self, problem: String) -> ! {
        (self.fatal)(Some(&Error::Mistake(problem)))
    }

    /// Records that the current call has allocated a block of `len` bytes at `start`. With padding,
    /// the block takes `room` bytes.
    pub fn allocated(&self, start: usize, len: usize, room: usize) {
        let mut blocks = self.blocks();
        blocks.extract_if(start..start + room, |_, _| true).for_each(drop);
        blocks.insert(start, Block { len, allocated_at: Site::current_or_unknown(), freed: None });
    }

    /// Notes that the current call has freed a block.
    pub fn freed(&self, start: usize) {
        let site = Some(Site::current_or_unknown());
        self.blocks().entry(start).and_modify(|block| block.freed = site);
    }

    /// Forgets every block.
    pub fn clear(&self) {
        self.blocks().clear();
    }

    /// Checks that `len` bytes at an address of the heap are in one live block, and returns its
    /// end.
    pub fn in_block(&self, argument: &str, address: usize, len: usize) -> usize {
        let Some((start, Block { len: size, allocated_at, freed })) = self.block_before(address)
        else {
            self.refuse(format!("{argument} {address:#x} is in no block of the symmetric heap"))
        };
        let skip = address - start;
        match freed {
            Some(freed_at) if skip < size => self.refuse(format!(
                "use after free: {argument} is in the block from {allocated_at}, which was freed by {freed_at}"
            )),
            _ if skip > size || len > size - skip => self.refuse(format!(
                "{argument} runs past the end of the block from {allocated_at}: \
                 {len} bytes at offset {skip}, but it has {size}"
            )),
            _ => start + size,
        }
    }

    /// Checks that `len` bytes of static data do not run out of the variable that they start in,
    /// and returns its end if it is known.
    pub fn in_variable(&self, argument: &str, address: usize, len: usize) -> Option<usize> {
        let (addresses, name) = symbols().around(address)?;
        if len > addresses.end - address {
            let (skip, size) = (address - addresses.start, addresses.len());
            self.refuse(format!(
                "{argument} runs past the end of `{name}`: {len} bytes at offset {skip}, but it has {size}"
            ));
        }
        Some(addresses.end)
    }

    /// If a plain access of `len` bytes at an address of the heap leaves the live blocks: what is wrong with it. A loop may run from one
    /// block into the next where the heap had no room for a gap.
    #[inline]
    pub fn outside_blocks(&self, mut address: usize, len: usize) -> Option<String> {
        let end = address + len;
        while address < end {
            let (start, Block { len: size, allocated_at, freed }) = self.block_before(address)?;
            let skip = address - start;
            match freed {
                Some(freed_at) if skip < size => {
                    return Some(format!(
                        "use after free: it is in the block from {allocated_at}, which was freed by {freed_at}"
                    ));
                }
                _ if skip >= size => {
                    return Some(format!(
                        "it runs past the end of the block from {allocated_at}: \
                         {} bytes at offset {skip}, but it has {size}",
                        end - address
                    ));
                }
                _ => address = start + size,
            }
        }
        None
    }

    /// Describes bytes of a block for a message.
    pub fn name_in_block(&self, address: usize, len: usize) -> Option<String> {
        let (start, block) =
            self.block_before(address).filter(|(start, block)| address - start < block.len)?;
        let object = format!("the block from {}", block.allocated_at);
        Some(name_part(address - start, len, block.len, object))
    }
}

/// The symbols of the executable, which are read when they are first needed.
fn symbols() -> &'static Symbols {
    static SYMBOLS: OnceLock<Symbols> = OnceLock::new();
    SYMBOLS.get_or_init(|| Symbols::read(executable::segments().base))
}

/// Describes bytes of a static variable for a message, as in "bytes 8 to 15 of `table`".
pub fn name_in_variable(address: usize, len: usize) -> Option<String> {
    let (addresses, name) = symbols().around(address)?;
    Some(name_part(address - addresses.start, len, addresses.len(), format!("`{name}`")))
}

fn name_part(first: usize, len: usize, size: usize, object: String) -> String {
    if len >= size { object } else { format!("bytes {first} to {} of {object}", first + len - 1) }
}
