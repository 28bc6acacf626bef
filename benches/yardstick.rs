//! The rows of `yardstick.c` in safe Rust, with the same work and the same method. Rust has no
//! symmetric static data, so `p_static` is missing.

#![forbid(unsafe_code)]

use farside::{Array, Cell, Job, Lock, Result, Signal, SignalOp, Strides, op};
use std::time::Instant;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// In words.
const BUFFER: usize = 32 * MIB / 8;
const WINDOW: usize = 512;
const SAMPLES: usize = 5;
const SAMPLE_NS: u64 = 15_000_000;

type Row<B> = fn(&mut B, usize, usize) -> Result<usize>;

struct Bench<'j> {
    job: &'j Job,
    me: usize,
    pes: usize,
    next: usize,
    /// The source of puts.
    private: &'j mut [u64],
    src: Array<'j, u64>,
    dst: Array<'j, u64>,
    addends: Array<'j, f64>,
    sums: Array<'j, f64>,
    flag: Cell<'j, u64>,
    counter: Cell<'j, u64>,
    lock: Lock<'j>,
    signal: Signal<'j>,
    /// It grows in step on every PE, so flags never need a reset.
    tick: u64,
}

/// Each row runs `n` rounds on `words` words, and returns the operations to divide by.
impl Bench<'_> {
    fn flag_ring(&mut self, n: usize, _: usize) -> Result<usize> {
        let (own, next) = (self.flag.own(), self.flag.on(self.next));
        for tick in (self.tick + 1..).take(n) {
            if self.me == 0 {
                next.put(tick);
            }
            own.wait_until(|flag| flag >= tick);
            if self.me != 0 {
                next.put(tick);
            }
        }
        self.tick += n as u64;
        Ok(n * self.pes)
    }

    fn signal_ring(&mut self, n: usize, words: usize) -> Result<usize> {
        let (next, last) = (self.dst.on(self.next), self.dst.own().at(words - 1));
        for tick in (self.tick + 1..).take(n) {
            self.private[words - 1] = tick;
            let send = || {
                next.put_with_signal(0, &self.private[..words], &self.signal, SignalOp::Set(tick))
            };
            if self.me == 0 {
                send();
            }
            self.signal.wait_for(tick);
            assert!(last.get() == tick);
            if self.me != 0 {
                send();
            }
        }
        self.tick += n as u64;
        Ok(n * self.pes)
    }

    fn store_window<const FENCED: bool>(&mut self, n: usize, _: usize) -> Result<usize> {
        for value in (self.tick + 1..).take(if self.me == 0 { n } else { 0 }) {
            let cells = self.dst.on(self.next);
            for k in 0..WINDOW {
                cells.at(k).put(value);
                if FENCED {
                    self.job.fence();
                }
            }
            self.job.quiet();
        }
        self.tick += n as u64;
        self.arrived(0)?;
        Ok(n * WINDOW)
    }

    /// Checks that PE 1 has the last value at `index`.
    fn arrived(&self, index: usize) -> Result<()> {
        self.job.barrier()?;
        assert!(self.me != 1 || self.dst.own().at(index).get() == self.tick);
        Ok(())
    }

    fn put(&mut self, n: usize, words: usize) -> Result<usize> {
        for _ in 0..n {
            self.tick += 1;
            self.private[words - 1] = self.tick;
            if self.me == 0 {
                self.dst.on(self.next).put(0, &self.private[..words]);
                self.job.quiet();
            }
        }
        self.arrived(words - 1).map(|()| n)
    }

    fn iput(&mut self, n: usize, words: usize) -> Result<usize> {
        for _ in 0..n {
            self.tick += 1;
            self.private[words - 1] = self.tick;
            if self.me == 0 {
                self.dst.on(self.next).put_strided(0, self.private, Strides::new(words).remote(2));
                self.job.quiet();
            }
        }
        self.arrived(2 * (words - 1)).map(|()| n)
    }

    fn get(&mut self, n: usize, _: usize) -> Result<usize> {
        self.counter.own().put(self.me as u64);
        self.job.barrier()?;
        if self.me == 0 {
            let next = self.counter.on(self.next);
            assert!((0..n).map(|_| next.get()).sum::<u64>() == (n * self.next) as u64);
        }
        Ok(n)
    }

    fn fetch_add(&mut self, n: usize, _: usize) -> Result<usize> {
        self.counter.own().put(0);
        self.job.barrier()?;
        for i in 0..if self.me == 0 { n } else { 0 } {
            assert!(self.counter.on(self.next).fetch_add(1) == i as u64);
        }
        Ok(n)
    }

    fn histogram(&mut self, n: usize, words: usize) -> Result<usize> {
        let mut x = 0x9e37_79b9_7f4a_7c15_usize.wrapping_mul(self.me + 1);
        let before = self.dst.own().at(0).get();
        self.job.barrier()?;
        for _ in 0..n * WINDOW {
            x = x.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            let cell = (x >> 20) & (words - 1);
            self.dst.on(((x >> 48) * self.pes) >> 16).at(cell.max(1)).add(1);
        }
        self.dst.on(self.next).at(0).add(1);
        self.job.barrier()?;
        assert!(self.dst.own().at(0).get() == before + 1);
        Ok(n * WINDOW)
    }

    fn barrier(&mut self, n: usize, _: usize) -> Result<usize> {
        (0..n).try_for_each(|_| self.job.barrier()).map(|()| n)
    }

    /// Collectives alternate between two destinations, so one is always ready. Returns its index.
    fn turn(&mut self) -> usize {
        self.tick += 1;
        self.tick as usize & 1
    }

    fn reduce(&mut self, n: usize, words: usize) -> Result<usize> {
        for _ in 0..n {
            let (turn, tick) = (self.turn(), self.tick as usize);
            let to = self.sums.slice(turn * MIB / 8..).slice(..words);
            let from = self.addends.slice(turn * words..).slice(..words);
            from.own().at(words - 1).put((tick + self.me) as f64);
            self.job.world().reduce(to, from, op::sum)?;
            let expected = tick * self.pes + self.pes * (self.pes - 1) / 2;
            assert!(to.own().at(words - 1).get() == expected as f64);
        }
        Ok(n)
    }

    fn bcast(&mut self, n: usize, words: usize) -> Result<usize> {
        for _ in 0..n {
            let (turn, root) = (self.turn(), self.tick as usize % self.pes);
            let (to, from) =
                (self.dst.slice(turn * BUFFER / 2..).slice(..words), self.src.slice(..words));
            from.own().at(words - 1).put(self.tick);
            self.job.world().broadcast(to, from, root)?;
            assert!(self.me == root || to.own().at(words - 1).get() == self.tick);
        }
        Ok(n)
    }

    fn exchange(&mut self, n: usize, words: usize) -> Result<usize> {
        for _ in 0..n {
            let (turn, all) = (self.turn(), ..words * self.pes);
            let (to, from) = (self.dst.slice(turn * BUFFER / 2..).slice(all), self.src.slice(all));
            (0..self.pes).for_each(|pe| from.own().at(pe * words).put(self.tick + self.me as u64));
            self.job.world().alltoall(to, from)?;
            assert!(to.own().at(self.next * words).get() == self.tick + self.next as u64);
        }
        Ok(n)
    }

    fn locked_increment(&mut self, n: usize, _: usize) -> Result<usize> {
        self.counter.own().put(0);
        self.job.barrier()?;
        let counter = self.counter.on(0);
        for _ in 0..n {
            let _guard = self.lock.acquire();
            counter.put(counter.get() + 1);
        }
        self.job.barrier()?;
        assert!(self.me != 0 || counter.get() == (n * self.pes) as u64);
        Ok(n * self.pes)
    }

    /// One timed sample. Every PE gets PE 0's time, so all take the same decisions.
    fn sample(&mut self, row: &str, n: usize) -> Result<(u64, usize)> {
        let (run, bytes): (Row<Self>, _) = match row {
            "flag_hop" => (Self::flag_ring, 8),
            "signal_hop_8" => (Self::signal_ring, 8),
            "signal_hop_64k" => (Self::signal_ring, 64 * KIB),
            "p" => (Self::store_window::<false>, 8),
            "p_fence" => (Self::store_window::<true>, 8),
            "g" => (Self::get, 8),
            "put_64" => (Self::put, 64),
            "put_1m" => (Self::put, MIB),
            "put_32m" => (Self::put, 32 * MIB),
            "iput_8k" => (Self::iput, 8 * KIB),
            "fetch_add" => (Self::fetch_add, 8),
            "histogram" => (Self::histogram, 32 * MIB),
            "lock" => (Self::locked_increment, 8),
            "barrier" => (Self::barrier, 0),
            "reduce_8" => (Self::reduce, 8),
            "reduce_1m" => (Self::reduce, MIB),
            "bcast_8" => (Self::bcast, 8),
            "bcast_1m" => (Self::bcast, MIB),
            "alltoall_64k" => (Self::exchange, 64 * KIB),
            _ => panic!("there is no row {row}"),
        };
        self.job.barrier()?;
        let start = Instant::now();
        let operations = run(self, n, bytes / 8)?;
        self.job.barrier()?;
        Ok((self.job.world().broadcast_value(start.elapsed().as_nanos() as u64, 0)?, operations))
    }

    fn measure(&mut self, row: &str) -> Result<()> {
        let mut n = 1;
        self.sample(row, n)?;
        while self.sample(row, n)?.0 < SAMPLE_NS || self.sample(row, n)?.0 < SAMPLE_NS {
            n *= 2;
        }
        let samples =
            (0..SAMPLES).map(|_| self.sample(row, n).map(|(ns, ops)| ns as f64 / ops as f64));
        let mut each = samples.collect::<Result<Vec<_>>>()?;
        each.sort_by(f64::total_cmp);
        if self.me == 0 {
            println!("{row} {:.2}", each[SAMPLES / 2]);
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let rows: Vec<String> = std::env::args().skip(1).collect();
    farside::run(|job| {
        if rows.is_empty() {
            return Ok(());
        }
        // C's puts come from symmetric memory too, which has huge pages.
        job.local(&mut job.array(BUFFER)?, |private| {
            let mut bench = Bench {
                job,
                me: job.pe(),
                pes: job.pes(),
                next: (job.pe() + 1) % job.pes(),
                private,
                src: job.array(BUFFER)?,
                dst: job.array(BUFFER)?,
                addends: job.array(2 * MIB / 8)?,
                sums: job.array(2 * MIB / 8)?,
                flag: job.cell(0)?,
                counter: job.cell(0)?,
                lock: job.new_lock()?,
                signal: job.signal()?,
                tick: 0,
            };
            rows.iter().try_for_each(|row| bench.measure(row))
        })?
    })
}
