//! The program's symmetric objects, as the checker knows them: their exact bounds, and their names.

use crate::error::{Error, Fatal};
use crate::os::executable;
use crate::os::symbols::Symbols;
use crate::site::Site;
use crate::sync::lock;
use std::collections::BTreeMap;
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
    symbols: OnceLock<Symbols>,
    fatal: Fatal,
}

impl Objects {
    /// An empty table. An access outside an object will be reported through `fatal`.
    pub fn new(fatal: Fatal) -> Self {
        Self { blocks: Mutex::default(), symbols: OnceLock::new(), fatal }
    }

    fn blocks(&self) -> MutexGuard<'_, BTreeMap<usize, Block>> {
        lock(&self.blocks)
    }

    fn symbols(&self) -> &Symbols {
        self.symbols.get_or_init(|| Symbols::read(executable::segments().base))
    }

    fn block_before(&self, address: usize) -> Option<(usize, Block)> {
        self.blocks().range(..=address).next_back().map(|(&start, &block)| (start, block))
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
        let (addresses, name) = self.symbols().around(address)?;
        if len > addresses.end - address {
            let (skip, size) = (address - addresses.start, addresses.len());
            self.refuse(format!(
                "{argument} runs past the end of `{name}`: {len} bytes at offset {skip}, but it has {size}"
            ));
        }
        Some(addresses.end)
    }

    /// Describes these bytes for a message, as in "bytes 8 to 15 of `table`".
    pub fn name(&self, address: usize, len: usize) -> String {
        let block = self.block_before(address).filter(|(start, block)| address - start < block.len);
        let (start, size, object) = match (block, self.symbols().around(address)) {
            (Some((start, block)), _) => {
                (start, block.len, format!("the block from {}", block.allocated_at))
            }
            (_, Some((at, name))) => (at.start, at.len(), format!("`{name}`")),
            _ => return format!("{len} bytes at {address:#x}"),
        };
        let first = address - start;
        if len >= size {
            object
        } else {
            format!("bytes {first} to {} of {object}", first + len - 1)
        }
    }
}
