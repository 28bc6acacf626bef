//! Three irregular kernels, each on mailboxes and on a hand-written bucket exchange: a histogram, an indexed gather, and k-mer counting.
//!
//! The argument is the number of items for each PE. PE 0 prints the median time of each form, and its ratio to the bucket exchange.
//! The forms take turns, and all must give the same checksum.
#![forbid(unsafe_code)]

use farside::{Job, Pod, Receiver, Result, Sender, op};
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::time::Instant;

/// The elements of the histogram and of the gather's table on each PE. That is 32 MiB, as in the yardstick's histogram.
const TABLE: usize = 4 << 20;
const ROUNDS: usize = 5;
/// The bucket exchange is tried with these numbers of items in a step, and the fastest counts.
const STEPS: [usize; 3] = [2048, 8192, 65536];
const K: usize = 21;

fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

/// The hand-written form: in each step every PE sorts some items into buckets, sends each bucket, and handles what it gets.
struct Buckets<'j, T: Pod> {
    me: usize,
    buckets: Vec<Vec<T>>,
    /// A channel to each other PE, and one from each.
    senders: Vec<Sender<'j, T>>,
    receivers: Vec<Receiver<'j, T>>,
}

impl<'j, T: Pod> Buckets<'j, T> {
    fn new(job: &'j Job, step: usize) -> Result<Self> {
        let (mut senders, mut receivers) = (Vec::new(), Vec::new());
        for distance in 1..job.pes() {
            let (sender, receiver) =
                job.channel(step, 2, Some((job.pe() + distance) % job.pes()))?;
            senders.extend(sender);
            receivers.extend(receiver);
        }
        let buckets = (0..job.pes()).map(|_| Vec::with_capacity(step)).collect();
        Ok(Self { me: job.pe(), buckets, senders, receivers })
    }

    #[inline(always)]
    fn push(&mut self, pe: usize, item: T) {
        self.buckets[pe].push(item);
    }

    fn exchange(&mut self, mut handle: impl FnMut(&[T])) -> Result<()> {
        for sender in &mut self.senders {
            sender.send(&self.buckets[sender.pe()])?;
        }
        handle(&self.buckets[self.me]);
        self.buckets.iter_mut().for_each(Vec::clear);
        self.receivers.iter_mut().try_for_each(|receiver| receiver.recv().map(|got| handle(&got)))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Mailbox,
    Buckets(usize),
    Atomics,
}

/// A PE and an index in its table.
type Place = (u32, u32);

fn weighted_sum(values: impl IntoIterator<Item = u64>) -> u64 {
    (1..)
        .zip(values)
        .fold(0, |sum: u64, (index, value)| sum.wrapping_add(mix(index).wrapping_mul(value)))
}

/// Runs `kernel` between two barriers, and returns its seconds.
fn timed(job: &Job, kernel: impl FnOnce() -> Result<()>) -> Result<f64> {
    job.barrier()?;
    let start = Instant::now();
    kernel()?;
    job.barrier()?;
    Ok(start.elapsed().as_secs_f64())
}

fn histogram(job: &Job, form: Form, places: &[Place]) -> Result<(f64, u64)> {
    let mut table = job.array::<u64>(TABLE)?;
    let count =
        |table: &mut [u64], bins: &[u32]| bins.iter().for_each(|&bin| table[bin as usize] += 1);
    // The table gets its pages before the clock starts.
    job.local(&mut table, |table| table.fill(1))?;
    let seconds = timed(job, || match form {
        Form::Mailbox => job.local(&mut table, |table| {
            job.world().mailboxes(|scope| {
                let bins = scope.open(|bins, _| count(table, bins))?;
                places.iter().for_each(|&(pe, bin)| bins.send(pe as usize, bin));
                Ok(())
            })
        })?,
        Form::Buckets(step) => job.local(&mut table, |table| {
            let mut bins = Buckets::new(job, step)?;
            places.chunks(step).try_for_each(|places| {
                places.iter().for_each(|&(pe, bin)| bins.push(pe as usize, bin));
                bins.exchange(|bins| count(table, bins))
            })
        })?,
        Form::Atomics => {
            places.iter().for_each(|&(pe, bin)| table.on(pe as usize).at(bin as usize).add(1));
            Ok(())
        }
    })?;
    Ok((seconds, weighted_sum(table.own().to_vec())))
}

fn gather(job: &Job, form: Form, places: &[Place]) -> Result<(f64, u64)> {
    let table: Vec<u64> = (0..TABLE).map(|index| mix((job.pe() * TABLE + index) as u64)).collect();
    let (me, mut values) = (job.pe() as u32, vec![1; places.len()]);
    // A request is the PE that asks, its own index, and the table's index. A reply is that PE's index, and the value.
    let reply = |&[_, position, index]: &[u32; 3]| [position.into(), table[index as usize]];
    let mut store = |replies: &[[u64; 2]]| {
        replies.iter().for_each(|&[position, value]| values[position as usize] = value)
    };
    let seconds = timed(job, || {
        let Form::Buckets(step) = form else {
            return job.world().mailboxes(|scope| {
                let replies = scope.open(|replies, _| store(replies))?;
                let requests = scope.open(move |requests: &[[u32; 3]], _| {
                    requests
                        .iter()
                        .for_each(|request| replies.send(request[0] as usize, reply(request)))
                })?;
                for (position, &(pe, index)) in (0..).zip(places) {
                    requests.send(pe as usize, [me, position, index]);
                }
                Ok(())
            });
        };
        let (mut requests, mut replies) = (Buckets::new(job, step)?, Buckets::new(job, step)?);
        for (first, places) in (0..).step_by(step).zip(places.chunks(step)) {
            for (position, &(pe, index)) in (first..).zip(places) {
                requests.push(pe as usize, [me, position, index]);
            }
            requests.exchange(|requests| {
                requests
                    .iter()
                    .for_each(|request| replies.push(request[0] as usize, reply(request)))
            })?;
            replies.exchange(&mut store)?;
        }
        Ok(())
    })?;
    Ok((seconds, weighted_sum(values)))
}

/// The keys are hashes already.
#[derive(Default)]
struct Identity(u64);

impl Hasher for Identity {
    fn write(&mut self, _: &[u8]) {
        unreachable!("the keys are words");
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

fn kmers(job: &Job, form: Form, bases: &[u8]) -> Result<(f64, u64)> {
    let mut counts = HashMap::<u64, u32, BuildHasherDefault<Identity>>::default();
    let mut count =
        |keys: &[u64]| keys.iter().for_each(|&key| *counts.entry(key).or_default() += 1);
    let (pes, mut kmer) = (job.pes() as u64, 0);
    let mut next = |base: u8| {
        kmer = (kmer << 2 | u64::from(base)) % (1 << (2 * K));
        let key = mix(kmer);
        ((((key >> 24 & 0xffff_ffff) * pes) >> 32) as usize, key)
    };
    let seconds = timed(job, || {
        let Form::Buckets(step) = form else {
            return job.world().mailboxes(|scope| {
                let keys = scope.open(|keys, _| count(keys))?;
                bases.iter().map(|&base| next(base)).for_each(|(pe, key)| keys.send(pe, key));
                Ok(())
            });
        };
        let mut keys = Buckets::new(job, step)?;
        bases.chunks(step).try_for_each(|bases| {
            bases.iter().map(|&base| next(base)).for_each(|(pe, key)| keys.push(pe, key));
            keys.exchange(&mut count)
        })
    })?;
    Ok((
        seconds,
        counts
            .iter()
            .fold(0, |sum: u64, (key, &count)| sum.wrapping_add(key.wrapping_mul(count.into()))),
    ))
}

fn compare(
    job: &Job,
    name: &str,
    others: &[Form],
    kernel: impl Fn(Form) -> Result<(f64, u64)>,
) -> Result<()> {
    let forms: Vec<_> = STEPS.map(Form::Buckets).iter().chain(others).copied().collect();
    let (mut times, mut expected) = (vec![Vec::new(); forms.len()], None);
    for _ in 0..ROUNDS {
        for (&form, times) in forms.iter().zip(&mut times) {
            let (seconds, checksum) = kernel(form)?;
            assert_eq!(checksum, *expected.get_or_insert(checksum), "the forms of {name} differ");
            times.push(job.world().reduce_value(seconds, op::max)?);
        }
    }
    let median = |times: &mut Vec<f64>| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
    let medians: Vec<_> = times.iter_mut().map(median).collect();
    let buckets = medians[..STEPS.len()].iter().copied().fold(f64::MAX, f64::min);
    if job.pe() == 0 {
        println!("{name:9} buckets {:7.1} ms", buckets * 1e3);
        for (&form, seconds) in others.iter().zip(&medians[STEPS.len()..]) {
            let form = if form == Form::Mailbox { "mailbox" } else { "atomics" };
            println!("{name:9} {form} {:7.1} ms {:6.2}", seconds * 1e3, seconds / buckets);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let items = std::env::args()
        .nth(1)
        .map_or(10_000_000, |items| items.parse().expect("a number of items"));
    farside::run(|job| {
        let random = |index: usize| mix((job.pe() * items + index) as u64 + 1);
        let place =
            |bits: u64| ((bits >> 40) as u32 % job.pes() as u32, (bits >> 8) as u32 % TABLE as u32);
        let places: Vec<Place> = (0..items).map(random).map(place).collect();
        // Reads of 100 bases, from a genome of a million.
        let base =
            |index: usize| (mix(random(index / 100) % 1_000_000 + index as u64 % 100) >> 62) as u8;
        let bases: Vec<u8> = (0..items).map(base).collect();
        compare(job, "histogram", &[Form::Mailbox, Form::Atomics], |form| {
            histogram(job, form, &places)
        })?;
        compare(job, "gather", &[Form::Mailbox], |form| gather(job, form, &places))?;
        compare(job, "kmers", &[Form::Mailbox], |form| kmers(job, form, &bases))
    })
}
