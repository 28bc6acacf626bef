//! Sorts random keys across the PEs. Each PE gets one range of values, and sorts it in a local phase.
//!
//! Usage: bucket_sort [KEYS ON EACH PE]

#![forbid(unsafe_code)]

use farside::op;
use std::error::Error;

fn scramble(seed: u64) -> u64 {
    let mixed = (seed ^ seed >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

/// A checksum that does not depend on the order of the keys.
fn checksum(keys: &[u32]) -> u64 {
    keys.iter().map(|&key| scramble(key.into())).fold(0, op::sum)
}

fn main() -> Result<(), Box<dyn Error>> {
    let count: usize = std::env::args().nth(1).map_or(Ok(1_000_000), |count| count.parse())?;
    farside::run(|job| {
        let (me, pes, world) = (job.pe(), job.pes(), job.world());
        let keys: Vec<u32> =
            (me * count..(me + 1) * count).map(|i| (scramble(i as u64) >> 32) as u32).collect();
        let mut buckets = vec![Vec::new(); pes];
        keys.iter().for_each(|&key| buckets[(key as usize * pes) >> 32].push(key));

        // Each PE reserves room on every other, which also tells all how much room is needed.
        let filled = job.cell(0)?;
        let reserve = |(pe, bucket): (usize, &Vec<u32>)| filled.on(pe).fetch_add(bucket.len());
        let offsets: Vec<usize> = buckets.iter().enumerate().map(reserve).collect();
        job.barrier()?;
        let len = filled.own().get();
        let mut sorted = job.array(world.reduce_value(len, op::max)?)?;

        farside::nonblocking(|scope| {
            (0..pes).for_each(|pe| scope.put(sorted.on(pe), offsets[pe], &buckets[pe]));
            Ok(())
        })?;
        let (least, greatest, sum) = job.local(&mut sorted, |sorted| {
            let mine = &mut sorted[..len];
            mine.sort_unstable();
            (mine.first().copied(), mine.last().copied(), checksum(mine))
        })?;

        let greatest_below = world.exclusive_scan_value(greatest.unwrap_or(0), op::max)?;
        assert!(least.is_none_or(|least| greatest_below <= least), "the ranges overlap");
        assert_eq!(
            world.reduce_value(sum, op::sum)?,
            world.reduce_value(checksum(&keys), op::sum)?
        );
        if me == 0 {
            println!("{} keys on {pes} PEs: sorted, correct", count * pes);
        }
        Ok(())
    })
}
