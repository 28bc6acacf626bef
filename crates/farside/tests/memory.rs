//! Arrays, cells, signals, locks, contexts and local phases.

use bytemuck::{Pod, Zeroable};
use farside::{ErrorKind, Job, Result, SignalOp, Strides, nonblocking, op, test};
use std::fmt::Debug;

fn next(job: &Job) -> usize {
    (job.pe() + 1) % job.pes()
}

fn previous(job: &Job) -> usize {
    (job.pe() + job.pes() - 1) % job.pes()
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(128))]
struct Wide([u64; 16]);

/// Every PE does the same random writes to the next, and keeps a model of them.
fn transfers_match_a_model<T: Pod + PartialEq + Debug>(job: &Job, make: fn(u8) -> T) -> Result<()> {
    const LEN: usize = 200;
    let (mut array, staging, signal) = (job.array::<T>(LEN)?, job.array::<T>(LEN)?, job.signal()?);
    let (mut random, mut model) = (fastrand::Rng::with_seed(4), vec![T::zeroed(); LEN]);
    let remote = array.on(next(job));
    for _ in 0..300 {
        let (offset, len) = (random.usize(..LEN / 2), random.usize(..LEN / 2));
        let data: Vec<T> = (0..LEN).map(|_| make(random.u8(..))).collect();
        let (count, block) = (random.usize(..10), random.usize(..4));
        let (local, far) = (block + random.usize(..5), block + random.usize(..5));
        let strides = Strides::new(count).block(block).local(local).remote(far);
        let pairs =
            (0..count).flat_map(|i| (0..block).map(move |k| (i * local + k, offset + i * far + k)));
        let way = random.usize(..5);
        match way {
            0 => remote.put(offset, &data[..len]),
            1 => remote.put_with_signal(offset, &data[..len], &signal, SignalOp::Add(1)),
            2 => (0..len).for_each(|i| remote.at(offset + i).put(data[i])),
            3 => {
                staging.own().put(0, &data);
                job.quiet();
                remote.copy_from(offset, staging.slice(..len).own());
            }
            _ => remote.put_strided(offset, &data, strides),
        }
        match way {
            ..4 => model[offset..offset + len].copy_from_slice(&data[..len]),
            _ => pairs.clone().for_each(|(here, there)| model[there] = data[here]),
        }
        job.quiet();
        assert_eq!(remote.to_vec(), model);
        assert_eq!(remote.at(offset).get(), model[offset]);
        let (mut got, mut expected) = (data.clone(), data);
        remote.get_strided(offset, &mut got, strides);
        pairs.for_each(|(here, there)| expected[here] = model[there]);
        assert_eq!(got, expected);
    }
    job.local(&mut array, |elements| assert!(elements == model && elements.as_ptr().is_aligned()))
}

#[test]
fn puts_and_gets_move_every_kind_of_element() {
    for pes in [1, 3] {
        test(pes, |job| {
            transfers_match_a_model(job, |n| n)?;
            transfers_match_a_model(job, |n| [n, 1, n])?;
            transfers_match_a_model(job, |n| [n; 8])?;
            transfers_match_a_model(job, f32::from)?;
            transfers_match_a_model(job, i64::from)?;
            transfers_match_a_model(job, |n| Wide([n.into(); 16]))
        });
    }
}

#[test]
fn atomics_from_every_thread_of_every_pe_are_exact() {
    test(3, |job| {
        let (sum, swapped, bits) = (job.cell(0i64)?, job.cell(0u32)?, job.array::<u64>(3)?);
        let (context, me) = (job.context(), job.pe());
        std::thread::scope(|threads| {
            for _ in 0..2 {
                threads.spawn(|| {
                    let context = context.private().unwrap();
                    for _ in 0..5000 {
                        context.on(&sum, 0).at(0).add(-2);
                        let (cell, mut seen) = (swapped.on(0), 0);
                        while let Err(found) = cell.compare_exchange(seen, seen + 1) {
                            seen = found;
                        }
                    }
                });
            }
        });
        assert_eq!(bits.on(0).at(0).fetch_or(1 << me) & 1 << me, 0);
        bits.on(0).at(1).xor(0b11 << me);
        bits.own().at(2).store(0b110);
        job.barrier()?;
        assert_eq!(bits.on(next(job)).at(2).fetch_and(0b011), 0b110);
        job.barrier()?;
        assert_eq!((sum.on(0).load(), swapped.on(0).load()), (-60_000, 30_000));
        assert_eq!(bits.on(0).to_vec(), [0b111, 0b1001, 0b010]);

        let real = job.cell(me as f64)?;
        assert_eq!(real.on(next(job)).swap(-0.5), next(job) as f64);
        assert_eq!(real.own().wait_until(|value| value < 0.0), -0.5);
        Ok(())
    });
}

#[test]
fn a_signal_brings_its_payload_at_every_size() {
    test(2, |job| {
        let (inbox, signals) = (job.array::<u64>(1 << 18)?, job.signals(2)?);
        for (round, len) in (1..).zip([0, 1, 2, 9, 1000, 1 << 18].repeat(20)) {
            inbox.on(next(job)).put_with_signal(
                0,
                &vec![round; len],
                &signals[0],
                SignalOp::Set(round),
            );
            assert_eq!(signals[0].wait_for(round), round);
            assert_eq!(inbox.slice(..len).own().to_vec(), vec![round; len]);
            signals[1].send(SignalOp::Add(2), previous(job));
            signals[1].wait_until(|credits| credits >= 2 * round);
        }
        assert_eq!(signals[1].value(), 240);
        Ok(())
    });
}

#[test]
fn a_context_numbers_pes_by_its_team() {
    test(3, |job| {
        let (cell, signal) = (job.cell(9)?, job.signal()?);
        let backwards = job.world().split_strided(2, -1, 3)?.unwrap();
        assert_eq!((backwards.pe_of(0), backwards.rank_of(0)), (Some(2), Some(2)));
        assert_eq!((backwards.pe_of(3), backwards.rank_of(usize::MAX)), (None, None));
        let context = backwards.context()?;
        context.on(&cell, job.pe()).at(0).put(job.pe());
        context.fence();
        context.send_signal(&signal, SignalOp::Set(1), job.pe());
        signal.wait_for(1);
        assert_eq!(cell.own().get(), backwards.rank());
        Ok(())
    });
}

#[test]
fn a_lock_excludes() {
    test(4, |job| {
        let (lock, count) = (job.new_lock()?, job.cell(0u32)?);
        for _ in 0..1000 {
            let _guard = lock.try_acquire().unwrap_or_else(|| lock.acquire());
            assert!(lock.try_acquire().is_none());
            count.on(3).put(count.on(3).get() + 1);
        }
        job.barrier()?;
        assert_eq!(count.on(3).get(), 4000);
        Ok(())
    });
}

#[test]
fn a_scope_completes_its_operations() {
    test(3, |job| {
        let (array, signal, count) = (job.array::<usize>(2)?, job.signal()?, job.cell(5u64)?);
        let (mine, mut old, mut got) = ([job.pe()], 0, [7; 2]);
        nonblocking(|scope| {
            scope.put(array.on(next(job)), 0, &mine);
            scope.put_with_signal(array.on(next(job)), 1, &mine, &signal, SignalOp::Add(1));
            scope.fetch_add(count.on(next(job)), 1, &mut old);
            Ok(())
        })?;
        nonblocking(|scope| {
            scope.get(array.on(next(job)), 0, &mut got);
            Ok(())
        })?;
        assert_eq!((old, got, signal.wait_for(1)), (5, [job.pe(); 2], 1));
        Ok(())
    });
}

#[test]
fn no_put_lands_during_a_local_phase() {
    test(3, |job| {
        let (mut outer, mut inner) = (job.array::<usize>(1000)?, job.array::<u8>(0)?);
        for round in 0..300 {
            outer.on(next(job)).put(0, &[round; 1000]);
            job.local(&mut outer, |elements| {
                job.local(&mut inner, |nothing| assert!(nothing.is_empty()))?;
                (0..job.pe()).for_each(|_| std::thread::yield_now());
                assert_eq!(elements, [round; 1000]);
                Result::<()>::Ok(())
            })??;
        }
        Ok(())
    });
}

#[test]
fn memory_is_reused_only_when_every_pe_has_dropped_it() {
    test(3, |job| {
        let mut random = fastrand::Rng::with_seed(job.pe() as u64);
        let (mut held, mut addresses) = (Vec::new(), std::collections::BTreeSet::new());
        for round in 1..1000 {
            let array = job.array::<u64>(100)?;
            assert_eq!(array.own().to_vec(), [0; 100]);
            addresses.insert(array.as_ptr());
            job.barrier()?;
            array.on(next(job)).put(0, &[round; 100]);
            held.push((round, array));
            if held.len() > 5 {
                let (round, array) = held.swap_remove(random.usize(..held.len()));
                job.quiet();
                assert_eq!(array.on(next(job)).to_vec(), [round; 100]);
            }
        }
        assert!(addresses.len() <= 3 * 5 + 1, "{} blocks were used", addresses.len());

        let array = job.array::<u8>(1 << 20)?;
        let address = array.as_ptr();
        job.free(array)?;
        assert_eq!(job.array::<u8>(1 << 20)?.as_ptr(), address);
        Ok(())
    });
}

#[test]
fn what_memory_cannot_hold_is_an_error_on_every_pe() {
    test(2, |job| {
        for len in [1 << 45, usize::MAX] {
            assert_eq!(job.array::<u64>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
            assert_eq!(job.signals(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
            assert_eq!(
                job.channel::<u64>(len, 3, None).unwrap_err().kind(),
                ErrorKind::OutOfMemory
            );
        }
        assert_eq!(job.world().reduce_value(job.array::<u8>(3)?.len(), op::sum)?, 6);
        Ok(())
    });
}
