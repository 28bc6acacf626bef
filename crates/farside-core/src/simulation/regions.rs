//! Every kind of region is reached by the one protocol: symmetric memory and device memory here, and
//! windows in `windows`.

use super::{Ending, Job, contents, seeds};
use crate::context::route::Routed;
use crate::kernel::accumulate::{Opcode, kernel};
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::Offset;
use crate::memory::regions::{Region, RegionId, VectorOp};
use crate::pe::Pe;
use crate::sync::atomic::Update;
use crate::sync::lock;
use crate::transport::shm::{Get, Put, Signal};
use std::ops::Range;
use std::sync::{Arc, Mutex};

#[test]
fn a_transfer_may_cross_segments_and_follow_the_growth_of_the_heap() {
    const LEN: usize = 3 << 20;
    for seed in seeds(3) {
        Job::new(seed, 2).run(|process| {
            for (round, len) in [(1, LEN), (2, 62 << 20)] {
                let block = process.allocate(len).part(len - LEN, LEN);
                let data: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8 + round).collect();
                process.perform(Put(Bytes::of(&data)), block, process.next());
                process.barrier();
                let mut back = vec![0; LEN];
                process.perform(Get(Bytes::of_mut(&mut back)), block.readable(), process.next());
                assert!(back == data && contents(block.local()) == data);
            }
        });
    }
}

/// Memory that the CPU cannot address, as a GPU's. A NIC can, if the region has those bytes for it.
struct Opaque(Mutex<Vec<u8>>, Option<Bytes<'static, Write>>);

impl Region for Opaque {
    fn part_at(&self, _: u64) -> Option<(u64, Bytes<'_, Write>)> {
        None
    }

    fn apply(&self, op: VectorOp, len: usize, reply: Option<Bytes<Write>>) -> Option<()> {
        let (mut memory, skip) =
            (lock(&self.0), (op.runs[0].start as u64 - Offset::DEVICE.0) as usize);
        let bytes = Bytes::of_mut(memory.get_mut(skip..skip + len)?);
        if let Some(reply) = reply {
            reply.copy_from(bytes);
        }
        match op.opcode {
            Opcode::Put => bytes.copy_from(op.data),
            Opcode::Get => {}
            Opcode::Accumulate(operator) => {
                kernel(operator)?.fold(bytes, bytes.readable(), op.data)
            }
        }
        Some(())
    }

    fn nic_part_at(&self, _: u64) -> Option<(u64, Bytes<'_, Write>)> {
        Some((Offset::DEVICE.0, self.1?))
    }

    fn segment_at(&self, _: u64) -> Option<Range<u64>> {
        self.1.map(|_| 0..u64::MAX)
    }
}

#[test]
fn a_nic_moves_long_transfers_of_device_memory_that_it_can_reach() {
    const LEN: usize = 700_000;
    for seed in seeds(12) {
        Job::new(seed, 2).run(|process| {
            let for_nic = Bytes::of_mut(vec![0u8; LEN].leak());
            // The CPU's view is a different one here, so the test sees who has done each operation.
            let device = Arc::new(Opaque(vec![0; 8].into(), Some(for_nic)));
            process.engine.regions.set(RegionId::DEVICE, device.clone());
            let (flag, target) =
                (process.allocate(8), process.route().off_node(Offset::DEVICE, Pe(process.next())));
            let (data, mut back) = (vec![7u8; LEN], vec![0u8; LEN]);
            target.put_signal(Bytes::of(&data), flag.offset(), Signal::Add(1));
            process.await_word(flag, 1);
            assert!(contents(for_nic) == data);
            process.barrier();
            Get(Bytes::of_mut(&mut back)).send(target);
            assert!(back == data);
            assert_eq!([3u64, 4, 0].map(|more| Update::Add(more).send(target)), [0, 3, 7]);
            process.barrier();
        });
    }
}

#[test]
fn a_region_with_no_key_gets_records_at_any_length_and_a_signal_follows_them() {
    const LEN: usize = 700_000;
    for seed in seeds(12) {
        let traffic = Job::new(seed, 2).run(|process| {
            let device = Arc::new(Opaque(vec![0; LEN].into(), None));
            process.engine.regions.set(RegionId::DEVICE, device.clone());
            let (flag, target) =
                (process.allocate(8), process.route().off_node(Offset::DEVICE, Pe(process.next())));
            for (round, len) in (1..).zip([8, 2000, LEN]) {
                let (data, mut back) = (vec![round as u8; len], vec![0u8; len]);
                target.put_signal(Bytes::of(&data), flag.offset(), Signal::Add(1));
                process.await_word(flag, round);
                assert!(lock(&device.0)[..len] == data);
                Get(Bytes::of_mut(&mut back)).send(target);
                assert!(back == data);
                process.barrier();
            }
        });
        assert_eq!(traffic[0].puts + traffic[0].gets, 0);
    }
}

#[test]
fn a_record_outside_symmetric_memory_ends_its_target() {
    let ends = Job::new(0, 2).try_run(|process| {
        if process.me == 0 {
            Put(Bytes::of(&[1u8; 8])).send(process.route().off_node(Offset(1 << 40), Pe(1)));
        }
    });
    assert!(matches!(&ends[1].0, Ending::Failed(message) if message.contains("out of bounds")));
}
