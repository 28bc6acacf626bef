//! The networks that the simulation imitates, by the rules in their manuals.
//!
//! Three rules hold on all of them, because some provider has each: a registration belongs to one worker
//! (`FI_MR_ENDPOINT` of `cxi`), the target of an RMA operation must know its origin (`efa`), and nothing is ordered.
//! With RDMA, local buffers must be registered (`FI_MR_LOCAL`), and nothing reports a peer that has ended.

use crate::transport::{Abilities, PutCompletion};

#[derive(Clone, Copy)]
pub struct Fabric {
    pub abilities: Abilities,
    /// Whether a remote address is an offset in its registration, and not a virtual address.
    pub counts_from_zero: bool,
    /// How many bytes a process may register for its peers.
    pub pin_limit: usize,
}

impl Fabric {
    /// UCX over TCP.
    pub const TCP: Self = Self {
        abilities: Abilities {
            is_rdma: false,
            eager_limit: 16 << 10,
            batch_size: 30 << 10,
            max_message: usize::MAX,
            put_completion: PutCompletion::Flush,
            allows_threads: false,
        },
        counts_from_zero: false,
        pin_limit: usize::MAX,
    };
    /// UCX over one InfiniBand card.
    pub const VERBS: Self =
        Self { abilities: Abilities { is_rdma: true, ..Self::TCP.abilities }, ..Self::TCP };
    /// The same with several cards. Messages pass the puts that another card has acknowledged and not yet written.
    pub const SEVERAL_NICS: Self = Self {
        abilities: Abilities {
            put_completion: PutCompletion::FlushAndGet,
            ..Self::VERBS.abilities
        },
        ..Self::VERBS
    };
    /// libfabric's `efa`, whose messages hold 8 KiB.
    pub const EFA: Self = Self {
        abilities: Abilities {
            eager_limit: 4 << 10,
            batch_size: 6 << 10,
            max_message: 8 << 10,
            put_completion: PutCompletion::Arrived,
            ..Self::VERBS.abilities
        },
        ..Self::VERBS
    };
    /// libfabric's `cxi`.
    pub const CXI: Self = Self { counts_from_zero: true, ..Self::EFA };

    pub const RDMA: [Self; 4] = [Self::VERBS, Self::SEVERAL_NICS, Self::CXI, Self::EFA];

    /// A fabric that varies with the seed. Most have small sizes, so that short tests take every path.
    pub fn for_seed(seed: u64) -> Self {
        let seed = seed as usize;
        let mut fabric = *Self::RDMA.get((seed + 4) % 5).unwrap_or(&Self::TCP);
        fabric.abilities.eager_limit = [64, 1024, 16 << 10][seed % 3];
        fabric.abilities.batch_size = [200, 30 << 10][seed / 3 % 2];
        fabric
    }
}
