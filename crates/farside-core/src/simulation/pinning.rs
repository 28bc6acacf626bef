//! How much memory is pinned.

use super::{Job, Process, contents};
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::backing::CHUNK;
use crate::memory::symmetric::Span;
use crate::transport::shm::{Get, Put};
use crate::transport::simulated::Fabric;

const MIB: usize = 1 << 20;

fn job(fabric: Fabric) -> Job {
    Job { fabric, ..Job::new(0, 2) }
}

/// Puts to the next PE's copy of `block` and reads it back. Returns the bytes that this PE then has pinned.
fn touch(process: &Process, block: Span<Write>) -> usize {
    let (data, mut back) = (vec![process.me as u8 + 1; block.len()], vec![0; block.len()]);
    process.perform(Put(Bytes::of(&data)), block, process.next());
    process.barrier();
    process.perform(Get(Bytes::of_mut(&mut back)), block.readable(), process.next());
    assert!(back == data && contents(block.local()) == vec![process.next() as u8 + 1; block.len()]);
    // After the barrier the peer may go on to other memory.
    let pinned = process.transport.traffic().pinned;
    process.barrier();
    pinned
}

fn free(process: &Process, block: Span<Write>) {
    process.engine.heap().free(block.local().start().addr()).unwrap();
}

#[test]
fn a_heap_that_grows_and_shrinks_in_steps_pins_at_most_twice_what_is_allocated() {
    const STEP: usize = 700_000;
    job(Fabric::VERBS).run(|process| {
        let mut blocks = Vec::new();
        for count in 1..=30 {
            blocks.push(process.allocate(STEP));
            assert!(touch(process, blocks[count - 1]) <= count * STEP + CHUNK);
        }
        while let Some(block) = blocks.pop() {
            free(process, block);
            assert!(
                process.transport.traffic().pinned
                    <= (2 * blocks.len() * STEP).max(MIB) + 2 * CHUNK
            );
        }
    });
}

#[test]
fn a_large_block_is_pinned_only_as_far_as_peers_use_it_and_is_given_back() {
    job(Fabric::CXI).run(|process| {
        let [before, mut large, after] = [64, 100 * MIB, 64].map(|len| process.allocate(len));
        for _ in 0..2 {
            touch(process, before);
            assert_eq!(touch(process, after), 2 * CHUNK);
            assert!((3 * MIB..=6 * MIB).contains(&touch(process, large.part(0, 3 * MIB))));
            touch(process, large);
            assert!(process.transport.traffic().registrations <= 12);
            free(process, large);
            let traffic = process.transport.traffic();
            assert_eq!((traffic.pinned, traffic.keys), (2 * CHUNK, 2));
            large = process.allocate(100 * MIB);
        }
    });
}

#[test]
fn a_block_that_has_shrunk_keeps_the_pages_that_its_last_segment_pins() {
    job(Fabric::VERBS).run(|process| {
        let block = process.allocate(120 * MIB);
        touch(process, block.part(119 * MIB, MIB));
        process.engine.heap().resize(block.local().start().addr(), 70 * MIB).unwrap();
        let later = process.allocate(50 * MIB).part(49 * MIB, MIB);
        assert!(contents(later.local()) == vec![0; MIB]);
        touch(process, later);
    });
}

#[test]
fn memory_that_cannot_be_pinned_is_reached_by_records() {
    job(Fabric { pin_limit: MIB, ..Fabric::EFA }).run(|process| {
        assert!((1..=MIB).contains(&touch(process, process.allocate(4 * MIB))));
    });
}
