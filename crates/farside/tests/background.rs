//! Nonblocking collectives and plans.

use farside::{
    AtomicOp, Error, ErrorKind, Plan, Request, SignalOp, Strides, nonblocking, op, test,
};
use std::time::Duration;

/// Appends decimal digits, which is associative and not commutative. The second number is the
/// scale.
fn append([a, scale]: [u64; 2], [b, shift]: [u64; 2]) -> [u64; 2] {
    [a.wrapping_mul(shift).wrapping_add(b), scale.wrapping_mul(shift)]
}

#[test]
fn scopes_and_plans_give_what_the_blocking_collectives_give() {
    for (pes, len) in [(1, 3), (2, 1), (3, 2), (3, 500), (19, 0), (19, 3), (19, 40), (67, 1)] {
        test(pes, |job| {
            let (team, source) = (job.world(), job.array(2 * len * pes)?);
            source.own().put(
                0,
                &(0..source.len()).map(|i| [(job.pe() + i) as u64, 10]).collect::<Vec<_>>(),
            );
            let (part, all) = (source.slice(..len), source.slice(..len * pes));
            let uneven = source.slice(..len * (job.pe() % 2));
            let results =
                [job.array(8 * len * pes)?, job.array(8 * len * pes)?, job.array(8 * len * pes)?];
            let [blocking, scoped, planned] = results.each_ref().map(|results| {
                move |index: usize, count: usize| {
                    results.slice(index * len * pes..).slice(..count * len)
                }
            });
            // A team, a scope and a plan all have these methods. Only a scope takes the team as an
            // argument.
            macro_rules! every_call {
                ($dest:ident, $on:expr, $($team:ident)?) => {(
                    $on.broadcast($($team,)? $dest(0, 1), part, pes / 2).discard(),
                    $on.fcollect($($team,)? $dest(1, pes), part).discard(),
                    $on.alltoall($($team,)? $dest(2, pes), all).discard(),
                    $on.alltoall_strided($($team,)? $dest(3, pes), 1, &source, 2).discard(),
                    $on.reduce($($team,)? $dest(4, 1), part, append).discard(),
                    $on.inclusive_scan($($team,)? $dest(5, 1), part, append).discard(),
                    $on.exclusive_scan($($team,)? $dest(6, 1), part, append).discard(),
                    $on.collect($($team,)? $dest(7, pes), uneven).discard(),
                )};
            }
            every_call!(blocking, team,);
            let mut plan = Plan::new(team);
            every_call!(planned, plan,);
            plan.barrier()?.sync()?;
            let mine = [job.pe() as u64, 10];
            let values = nonblocking(|scope| {
                scope.start(&plan, 2);
                every_call!(scoped, scope, team);
                assert_eq!(scope.collect(team, scoped(7, pes), uneven).wait()?, len * (pes / 2));
                (scope.barrier(team), scope.sync(team)).1.wait()?;
                let requests = [
                    scope.broadcast_value(team, mine, pes - 1),
                    scope.reduce_value(team, mine, append),
                    scope.inclusive_scan_value(team, mine, append),
                    scope.exclusive_scan_value(team, mine, append),
                ];
                requests.into_iter().rev().map(Request::wait).collect::<Result<Vec<_>, _>>()
            })?;
            let expected = [
                team.exclusive_scan_value(mine, append)?,
                team.inclusive_scan_value(mine, append)?,
                team.reduce_value(mine, append)?,
                [pes as u64 - 1, 10],
            ];
            assert_eq!(values, expected);
            let [blocking, scoped, planned] =
                results.each_ref().map(|results| results.own().to_vec());
            assert!(blocking == scoped && blocking == planned);
            assert!(len == 0 || blocking[0] == [pes as u64 / 2, 10]);
            Ok(())
        });
    }
}

/// Lets one macro discard what the three kinds of call return.
trait Discard {
    fn discard(self);
}

impl<T> Discard for Result<T, Error> {
    fn discard(self) {
        self.unwrap_or_else(|error| panic!("{error}"));
    }
}

impl<T> Discard for Request<'_, T> {
    fn discard(self) {}
}

#[test]
fn threads_wait_for_different_requests() {
    test(3, |job| {
        nonblocking(|scope| {
            let start = |i| (i, scope.reduce_value(job.world(), i, op::sum));
            let (mut indices, mut requests): (Vec<u32>, Vec<_>) = (0..300).map(start).unzip();
            let others: Vec<_> = (300..900).map(start).collect();
            std::thread::scope(|threads| {
                threads.spawn(|| {
                    for (i, request) in others.into_iter().rev() {
                        while !request.test() {}
                        assert_eq!(request.wait().unwrap(), 3 * i);
                    }
                });
                while let Some(at) = Request::wait_any(&requests) {
                    assert_eq!(requests.swap_remove(at).wait()?, 3 * indices.swap_remove(at));
                }
                assert!(indices.is_empty());
                Ok(())
            })
        })
    });
}

#[test]
fn every_step_of_a_plan_runs_while_its_owner_sleeps() {
    test(3, |job| {
        let (next, previous) = ((job.pe() + 1) % 3, (job.pe() + 2) % 3);
        let (go, done) = (job.signal()?, job.signal()?);
        let (mine, far, back, olds) =
            (job.array(4)?, job.array::<i32>(8)?, job.array(8)?, job.array(3)?);
        let (word, scale) = (job.cell(0b1100)?, 10);
        mine.own().put(0, &[1, 2, 3, job.pe() as i32]);
        let mut plan = Plan::new(job.world());
        plan.wait(&go, 1, 0)
            .put(far.slice(..4), &mine, next)
            .put_strided(far.slice(4..), &mine, Strides::new(2).remote(3).local(2), next)
            .quiet()
            .get(back.slice(..4), far.slice(4..), next)
            .get_strided(back.slice(4..), &far, Strides::new(2).block(2).remote(6), next)
            .reduce_local(back.slice(..4), &mine, |left, right| left * scale + right)
            .atomic(&word, AtomicOp::xor(0b0110), next)
            .fence()
            .fetch_atomic(olds.slice(..1), &word, AtomicOp::compare_exchange(0b1010, -1), next)
            .fetch_atomic(olds.slice(1..2), &word, AtomicOp::store(7), next)
            .load(olds.slice(2..), &word, next)
            .fence()
            .send_signal(&done, SignalOp::Add(1), next)
            .send_signal(&done, SignalOp::Add(1), job.pe());
        nonblocking(|scope| {
            let request = scope.start(&plan, 1);
            assert!(!request.test());
            job.barrier()?;
            go.send(SignalOp::Set(1), next);
            while done.value() < 2 {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        })?;
        assert_eq!(far.own().to_vec(), [1, 2, 3, previous as i32, 1, 0, 0, 3]);
        assert_eq!(back.own().to_vec(), [11, 2, 3, 30 + job.pe() as i32, 1, 2, 0, 3]);
        assert_eq!(olds.own().to_vec(), [0b1010, -1, 7]);
        Ok(())
    });
}

#[test]
fn a_plan_that_is_never_triggered_is_cancelled_by_hand_or_by_a_failure_of_its_scope() {
    test(1, |job| {
        let never = job.signal()?;
        let mut plan = Plan::new(job.world());
        plan.wait(&never, 1, 0);
        nonblocking(|scope| {
            let request = scope.start(&plan, 1);
            plan.cancel();
            assert_eq!(request.wait().unwrap_err().kind(), ErrorKind::Cancelled);
            Ok(())
        })?;
        let failed =
            nonblocking(|scope| (scope.start(&plan, 1), job.world().split_2d(0)).1.map(drop));
        assert_eq!(failed.unwrap_err().kind(), ErrorKind::InvalidInput);
        let unwind = || nonblocking::<()>(|scope| panic!("{:?}", scope.start(&plan, 1)));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(unwind)).is_err());
        // The plan would refuse a new step if a run were still pending.
        plan.fence();
        Ok(())
    });
}

#[test]
fn an_operator_that_panics_on_a_lone_pe_fails_its_request() {
    test(1, |job| {
        let cell = job.cell(0)?;
        let mut plan = Plan::new(job.world());
        plan.reduce_local(&cell, &cell, |_, _| panic!("boom"));
        let error = nonblocking(|scope| scope.start(&plan, 1).wait()).unwrap_err();
        assert!(error.to_string().ends_with("an operator panicked"));
        Ok(())
    });
}

#[test]
fn an_operator_whose_drop_panics_cannot_end_a_scope_early() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("boom");
        }
    }
    test(1, |job| {
        let (array, bomb) = (job.array::<u64>(1 << 20)?, Bomb);
        let operator = move |left, _| (&bomb, left).1;
        let outcome = nonblocking(|scope| {
            scope.reduce(job.world(), &array, &array, operator);
            Ok(())
        });
        assert!(outcome.unwrap_err().to_string().ends_with("an operator panicked"));
        Ok(())
    });
}

#[test]
fn a_scope_learns_that_an_inner_one_has_cancelled_its_plan() {
    test(1, |job| {
        let (never, world) = (job.signal()?, job.world());
        let mut plan = Plan::new(world);
        plan.wait(&never, 1, 0);
        let outer = nonblocking(|scope| {
            scope.start(&plan, 1);
            assert!(
                nonblocking(|inner| (inner.start(&plan, 1), world.split_2d(0)).1.map(drop))
                    .is_err()
            );
            Ok(())
        });
        assert_eq!(outer.unwrap_err().kind(), ErrorKind::Cancelled);
        Ok(())
    });
}

#[test]
fn calls_that_differ_fail_on_every_pe_even_if_nobody_waits() {
    test(11, |job| {
        let team = job.world().split_2d(11)?.0;
        for _ in 0..2 {
            let outcome = nonblocking(|scope| {
                match job.pe() {
                    10 => drop(scope.sync(&team)),
                    _ => drop(scope.reduce_value(&team, 1, op::sum)),
                }
                Ok(())
            });
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfStep);
        }
        team.barrier()
    });
}
