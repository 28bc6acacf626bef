//! Windows.

use farside::window::{Operator, Progress, Window};
use farside::{ErrorKind, Job, Result, test};

/// Runs `work` on each flavour of window. Each rank has `len` zeros, and `work` also gets the index
/// at which each rank's elements start.
fn each_flavour(
    job: &Job,
    len: usize,
    work: impl Fn(&Window<u64>, &[usize]) -> Result<()>,
) -> Result<()> {
    let world = job.world();
    let dynamic = world.dynamic_window()?;
    let own = dynamic.attach(len)?;
    let starts =
        (0..job.pes()).map(|root| world.broadcast_value(own, root)).collect::<Result<_>>()?;
    let zeros = vec![0; job.pes()];
    for (window, starts) in [
        (world.window(len)?, &zeros),
        (world.window_from(vec![0; len])?, &zeros),
        (dynamic, &starts),
    ] {
        work(&window, starts)?;
        window.free()?;
    }
    Ok(())
}

fn own<const N: usize>(window: &Window<u64>, starts: &[usize]) -> Result<[u64; N]> {
    let mut words = [0; N];
    window.read_own(starts[window.rank()], &mut words).map(|()| words)
}

#[test]
fn every_kind_of_epoch_delivers() {
    for pes in [1, 3] {
        test(pes, |job| {
            let (me, next, previous) =
                (job.pe() as u64, (job.pe() + 1) % pes, (job.pe() + pes - 1) % pes);
            each_flavour(job, 20_000, |window, starts| {
                let mut long = vec![me + 1; 20_000];
                window.fence()?;
                window.put(next, starts[next], &long)?;
                long.fill(0);
                window.fence()?;
                window.get(next, starts[next], &mut long)?;
                assert!(long.iter().all(|&word| word == me + 1));
                window.fence()?;

                let (exposure, access) = (window.post(&[previous])?, window.start(&[next])?);
                window.put(next, starts[next], &[me + 10])?;
                access.end()?;
                exposure.end()?;
                assert_eq!(own(window, starts)?, [previous as u64 + 10]);

                window.set_counters(2)?;
                assert_eq!(window.counters(next)?, 2);
                let _epoch = window.lock_all()?;
                for round in 1..50 {
                    window.put_notify(next, starts[next], &[round; 3], 0)?;
                    assert_eq!(
                        (window.wait_for(0, round)?, own(window, starts)?),
                        (round, [round; 3])
                    );
                    window.get_notify(previous, starts[previous], &mut [0], 1)?;
                    while window.take_notifications(1)? == 0 {}
                }
                assert_eq!((window.notifications(0)?, window.notifications(1)?), (49, 0));
                Ok(())
            })
        });
    }
}

#[test]
fn threads_with_duplicates_lose_no_update() {
    test(3, |job| {
        each_flavour(job, 3, |window, starts| {
            let count = |duplicate: Window<u64>| -> Result<()> {
                for _ in 0..50 {
                    let (epoch, mut word) = (duplicate.lock_exclusive(0)?, [0]);
                    duplicate.get(0, starts[0], &mut word)?;
                    duplicate.put(0, starts[0], &[word[0] + 1])?;
                    drop(epoch);
                    let (_epoch, mut seen) = (duplicate.lock_shared(0)?, 0);
                    duplicate.accumulate(0, starts[0] + 1, &[1], Operator::Sum)?;
                    while let found =
                        duplicate.compare_and_swap(0, starts[0] + 2, seen, seen + 1)?
                        && found != seen
                    {
                        seen = found;
                    }
                }
                Ok(())
            };
            std::thread::scope(|threads| {
                for duplicate in [window.duplicate(), window.duplicate()] {
                    threads.spawn(move || count(duplicate.unwrap()).unwrap());
                }
            });
            window.barrier()?;
            assert_eq!(own(window, starts)?, [if job.pe() == 0 { 300 } else { 0 }; 3]);
            Ok(())
        })
    });
}

#[test]
fn operators_suit_their_types() {
    test(3, |job| {
        let Some(team) = job.world().split_strided(2, -2, 2)? else { return Ok(()) };
        let (pairs, numbers) =
            (team.window_from(vec![[1.0, 9.0]])?, team.window_from(vec![3i8; team.rank()])?);
        let (_all, _one, mut old) = (pairs.lock_all()?, numbers.lock_shared(1)?, [0]);
        pairs.accumulate(0, 0, &[[5.0, job.pe() as f64]], Operator::MaxLoc)?;
        assert_eq!(
            pairs.accumulate(0, 0, &[[0.0; 2]], Operator::Xor).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        numbers.accumulate(1, 0, &[-7], Operator::Product)?;
        numbers.barrier()?;
        numbers.fetch_accumulate(1, 0, &[0], &mut old, Operator::Keep)?;
        assert_eq!((old, numbers.len_of(0)?, numbers.len_of(1)?), ([147u8 as i8], 0, 1));
        drop((_all, _one));
        assert_eq!(pairs.free()?, [[[5.0, 0.0], [1.0, 9.0]][team.rank()]]);
        Ok(())
    });
}

#[test]
fn mistakes_are_errors_and_write_nothing() {
    test(2, |job| {
        let other = 1 - job.pe();
        each_flavour(job, 4, |window, starts| {
            let kind = |outcome: Result<()>| outcome.unwrap_err().kind();
            assert_eq!(kind(window.put(other, starts[other], &[1])), ErrorKind::InvalidInput);
            let epoch = window.lock_shared(other)?;
            assert_eq!(kind(window.lock_all().map(drop)), ErrorKind::InvalidInput);
            assert_eq!(kind(window.put(2, 0, &[1])), ErrorKind::InvalidInput);
            for index in [starts[other] + 2, usize::MAX] {
                assert_eq!(kind(window.put(other, index, &[1; 3])), ErrorKind::OutOfRange);
                assert_eq!(
                    kind(window.accumulate(other, index, &[1; 3], Operator::Or)),
                    ErrorKind::OutOfRange
                );
            }
            assert_eq!(
                kind(window.write_own(starts[job.pe()] + 2, &[1; 3])),
                ErrorKind::OutOfRange
            );
            epoch.end()?;
            window.barrier()?;
            assert_eq!(own(window, starts)?, [0; 4]);
            Ok(())
        })?;
        let error = job.world().window::<u64>(usize::MAX * job.pe()).unwrap_err();
        assert_eq!(error.kind(), [ErrorKind::PeerFailed, ErrorKind::OutOfMemory][job.pe()]);
        Ok(())
    });
}

#[test]
fn a_released_grant_is_out_of_reach() {
    test(2, |job| {
        let window = job.world().dynamic_window::<[u8; 3]>()?;
        let grant = window.grant(vec![[0; 3]; 2])?;
        let view = window.view(job.world().broadcast_value(grant.handle(), 0)?)?;
        assert_eq!(
            window.view(bytemuck::Zeroable::zeroed()).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        window.fence()?;
        view.put(0, job.pe(), &[[1 + job.pe() as u8; 3]])?;
        window.fence()?;
        let elements = grant.release();
        window.fence()?;
        assert_eq!(
            view.put(0, 0, &[[9; 3]]).and(view.flush(0)).unwrap_err().kind(),
            ErrorKind::OutOfRange
        );
        assert!(view.write_own(0, &[[9; 3]]).is_err());
        window.fence()?;
        assert_eq!(elements, [[[1; 3], [2; 3]], [[0; 3]; 2]][job.pe()]);
        Ok(())
    });
}

#[test]
fn peers_of_the_node_can_load_shared_memory() {
    test(2, |job| {
        let (other, is_near) = (1 - job.pe(), job.node().size() == 2);
        let (allocated, dynamic) =
            (job.world().window::<[u16; 3]>(4)?, job.world().dynamic_window::<[u16; 3]>()?);
        let index = dynamic.attach(4)?;
        let starts =
            [job.world().broadcast_value(index, 0)?, job.world().broadcast_value(index, 1)?];
        for (window, starts) in [(allocated, [0, 0]), (dynamic, starts)] {
            window.write_own(starts[job.pe()] + 1, &[[5 + job.pe() as u16; 3]])?;
            window.barrier()?;
            // SAFETY: nobody writes the element any more.
            let first = window
                .shared(other, starts[other] + 1)?
                .map(|rest| (rest.len(), unsafe { rest.as_ref()[0] }));
            assert_eq!(first, is_near.then_some((3, [5 + other as u16; 3])));
            assert_eq!(
                window.progress(other)?,
                if is_near { Progress::Hardware } else { Progress::Agent }
            );
            assert_eq!(
                window.shared(other, starts[other] + 5).unwrap_err().kind(),
                ErrorKind::OutOfRange
            );
            window.free()?;
        }
        Ok(())
    });
}

#[test]
fn a_dropped_duplicate_leaves_no_transfer_behind() {
    test(2, |job| {
        each_flavour(job, 1, |window, starts| {
            window.fence()?;
            window.duplicate()?.put(1 - job.pe(), starts[1 - job.pe()], &[7])?;
            window.fence()?;
            assert_eq!(own(window, starts)?, [7]);
            Ok(())
        })
    });
}

#[test]
fn a_broadcast_does_not_pass_for_a_new_window() {
    test(2, |job| {
        let team = job.world().split_strided(0, 1, 2)?.unwrap();
        if job.pe() == 0 {
            let _ = team.broadcast_value([1usize; 6], 0);
        } else {
            let error = team.window::<u8>(1).unwrap_err();
            assert!(error.to_string().contains("but PE 0 is in a broadcast"), "{error}");
        }
        job.barrier()
    });
}
