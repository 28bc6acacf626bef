//! Counts the k-mers of some DNA reads on a mailbox. Each k-mer goes to the PE that its hash names, which keeps an ordinary `HashMap`.
//!
//! Usage: kmers [READS_PER_PE]
#![forbid(unsafe_code)]

use farside::op;
use std::collections::HashMap;

const K: usize = 21;
const READ: usize = 100;
const GENOME: u64 = 100_000;

fn hash(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
}

/// The k-mers of one read of a random genome, with two bits for each base.
fn kmers_of(read: usize) -> impl Iterator<Item = u64> {
    let bases = (hash(read as u64) % GENOME..).take(READ).map(|position| hash(!position) % 4);
    let slide = |kmer: &mut u64, base| {
        *kmer = (*kmer << 2 | base) % (1 << (2 * K));
        Some(*kmer)
    };
    bases.scan(0, slide).skip(K - 1)
}

fn main() -> farside::Result<()> {
    let reads = std::env::args().nth(1).map_or(50_000, |reads| reads.parse().expect("a number"));
    farside::run(|job| {
        let (mut counts, mut sent) = (HashMap::<u64, u64>::new(), 0);
        job.world().mailboxes(|scope| {
            let mailbox = scope.open(|kmers: &[u64], _| {
                kmers.iter().for_each(|&kmer| *counts.entry(kmer).or_default() += 1)
            })?;
            for kmer in (job.pe() * reads..).take(reads).flat_map(kmers_of) {
                mailbox.send(hash(kmer) as usize % job.pes(), kmer);
                sent += hash(kmer);
            }
            Ok(())
        })?;

        let counted: u64 = counts.iter().map(|(&kmer, count)| hash(kmer) * count).sum();
        let balance = job.world().reduce_value(sent.wrapping_sub(counted), op::sum)?;
        let distinct = job.world().reduce_value(counts.len(), op::sum)?;
        assert_eq!(balance, 0, "some k-mers were lost or counted twice");
        if job.pe() == 0 {
            println!("{distinct} distinct k-mers on {} PEs, correct", job.pes());
        }
        Ok(())
    })
}
