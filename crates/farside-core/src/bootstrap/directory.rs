//! Every PE's network address, kept once for each node.
//!
//! All addresses are fetched at start-up, because later an MPI library in the process may be using
//! the launcher's connection, or may have closed it. The node's PEs divide the fetching between
//! them.

use super::exchange::Exchange;
use crate::error::{Error, Result, cannot};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, SharedArray};
use crate::pe::{Locality, Pe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How many bytes of an address go into one value of the launcher's store.
const PIECE_BYTES: usize = 400;
/// How many words are reserved for each PE's address. Untouched words take no memory.
const WORDS_PER_PE: usize = 512;

/// A table in the node's shared memory. Word 0 counts the words that addresses take. Word `1 + pe`
/// holds the start and the length of that PE's address. The addresses follow.
pub struct Directory(SharedArray<AtomicU64>);

impl Directory {
    /// Publishes this PE's address in pieces. The last piece is shorter than the others, and may be
    /// empty.
    pub(super) fn publish(exchange: &dyn Exchange, address: &[u8]) -> Result<()> {
        let last = address.len().is_multiple_of(PIECE_BYTES).then_some(&[][..]);
        let mut pieces = address.chunks(PIECE_BYTES).chain(last).enumerate();
        // No launcher accepts an empty value, so each value starts with `x`.
        pieces.try_for_each(|(index, piece)| {
            exchange.put(&format!("address{index}"), &format!("x{}", hex::encode(piece)))
        })
    }

    fn fetch(exchange: &dyn Exchange, pe: Pe) -> Result<Vec<u8>> {
        let mut address = Vec::new();
        for index in 0.. {
            let value = exchange.get(pe, &format!("address{index}"))?;
            let piece = value.strip_prefix('x').and_then(|digits| hex::decode(digits).ok());
            address.extend(
                piece.ok_or_else(|| Error::Launcher(format!("the address of {pe} is damaged")))?,
            );
            if address.len() < (index + 1) * PIECE_BYTES {
                break;
            }
        }
        Ok(address)
    }

    /// Fills the directory. All PEs call it together, after all have published.
    pub(super) fn gather(
        exchange: &dyn Exchange,
        file: &SharedFile,
        locality: Locality,
    ) -> Result<Self> {
        let size = locality.world().size();
        let section = file.map_section((1 + size + size * WORDS_PER_PE) * 8, Alignment::ANY);
        let words =
            SharedArray::<AtomicU64>::from(section.map_err(cannot("map the PEs' addresses"))?.0);
        for pe in (locality.index()..size).step_by(locality.node().size()) {
            let mut address = Self::fetch(exchange, Pe(pe))?;
            address.resize(address.len().next_multiple_of(8), 0);
            let (new, count) = (address.as_chunks().0, address.len() / 8);
            let start = 1 + size + words[0].fetch_add(count as u64, Relaxed) as usize;
            let too_long = || {
                Error::Launcher(
                    "UCX's addresses are too long; name fewer devices in UCX_NET_DEVICES".into(),
                )
            };
            let room = words.get(start..start + count).ok_or_else(too_long)?;
            room.iter()
                .zip(new)
                .for_each(|(word, &bytes)| word.store(u64::from_ne_bytes(bytes), Relaxed));
            words[1 + pe].store((start as u64) << 32 | count as u64, Relaxed);
        }
        // The fence's system calls also make the stores above visible to the node's other PEs.
        exchange.fence().map(|()| Self(words))
    }

    /// The address of `pe`.
    pub fn address(&self, pe: Pe) -> Vec<u8> {
        let entry = self.0[1 + pe.0].load(Relaxed);
        let words = &self.0[(entry >> 32) as usize..][..entry as u32 as usize];
        words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect()
    }
}
