//! Every PE's network address, kept once for each node.
//!
//! They are all fetched at start-up, a share by each of the node's PEs, because an MPI library in the
//! process may be using the launcher's connection later, or may have closed it.

use super::exchange::Exchange;
use crate::error::{Error, Result, cannot};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, SharedArray};
use crate::pe::{Locality, Pe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The bytes of an address that one value carries.
const PIECE: usize = 400;
/// The words that there is room for, for each PE. Untouched ones take no memory.
const ROOM: usize = 512;

/// The words in use, then each PE's place and length, then the addresses.
pub struct Directory(SharedArray<AtomicU64>);

impl Directory {
    /// Publishes this PE's address. A piece that is not full is the last.
    pub(super) fn publish(exchange: &dyn Exchange, address: &[u8]) -> Result<()> {
        let last = address.len().is_multiple_of(PIECE).then_some(&[][..]);
        let mut pieces = address.chunks(PIECE).chain(last).enumerate();
        // No launcher takes an empty value.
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
            if address.len() < (index + 1) * PIECE {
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
        let section = file.map_section((1 + size + size * ROOM) * 8, Alignment::ANY);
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
        // Its system calls also order those stores.
        exchange.fence().map(|()| Self(words))
    }

    /// The address of `pe`.
    pub fn address(&self, pe: Pe) -> Vec<u8> {
        let entry = self.0[1 + pe.0].load(Relaxed);
        let words = &self.0[(entry >> 32) as usize..][..entry as u32 as usize];
        words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect()
    }
}
