package weir_test

import (
	"context"
	"errors"
	"io"
	"syscall"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/retry"
)

// trippedStage returns a stage whose breaker has just opened for 5 s.
func trippedStage(t *testing.T) *stage {
	t.Helper()
	s := newStage(t, weir.Config{Retry: retry.Policy{MaxAttempts: 1}}, replyStatus(500))
	for range 10 {
		s.get(t.Context()).wantStatus(t, 500)
	}
	if err := s.get(t.Context()).errorMatching(t, weir.ErrCircuitOpen); err.Sent || err.RetryAfter != 5*time.Second {
		t.Fatalf("got %#v", err)
	}
	return s
}

func TestOnlyTheServersFaultsMoveTheBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t, weir.Config{
			Limits:   parseLimits("100/s"),
			MaxQueue: 5,
			Retry:    retry.Policy{MaxAttempts: 1, AttemptTimeout: time.Second},
		}, replyAfter(500*time.Millisecond, replyOK))

		for range 100 {
			s.get(contextFor(t, 100*time.Millisecond)).wantError(t, context.DeadlineExceeded)
		}
		for range 20 {
			s.do(requestFor(t.Context(), "PUT", scriptURL, iotest.ErrReader(io.ErrNoProgress))).wantError(t, io.ErrNoProgress)
		}
		for range 6 {
			s.beginGet(t.Context())
		}
		for range 100 {
			s.get(t.Context()).wantError(t, weir.ErrQueueFull)
		}
		s.callers.Wait()
		s.play(replyStatus(404), replyStatus(501))
		for range 20 {
			s.get(t.Context())
		}
		if changes := s.eventsOf(weir.EventCircuit); len(changes) > 0 {
			t.Fatalf("the breaker moved: %+v", changes)
		}

		s.play(replyNever)
		for range 32 {
			s.get(t.Context())
		}
		s.get(t.Context()).wantError(t, weir.ErrCircuitOpen)
	})
}

func TestCanceledProbeMakesWayForAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := trippedStage(t)
		time.Sleep(5 * time.Second)
		s.play(replyNever, replyOK)
		s.get(contextFor(t, time.Second)).wantError(t, context.DeadlineExceeded)
		s.get(t.Context()).wantStatus(t, 200)
		if got := s.Stats()[0].Circuit; got != weir.CircuitClosed {
			t.Errorf("the circuit is %s", got)
		}
	})
}

func TestOneProbeGoesWhenManyArrive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := trippedStage(t)
		time.Sleep(5 * time.Second)
		s.play(replyAfter(10*time.Second, replyOK))
		endings := make(chan ending, 100)
		for range cap(endings) {
			s.callers.Go(func() { endings <- s.get(t.Context()) })
		}
		refused := 0
		for range cap(endings) {
			if errors.Is((<-endings).err, weir.ErrCircuitOpen) {
				refused++
			}
		}
		if s.wantArrivals(11); refused != 99 {
			t.Errorf("%d calls were refused, want 99", refused)
		}
	})
}

func TestRefusedRetryKeepsTheErrorBeforeIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t, weir.Config{Breaker: weir.Breaker{MinCalls: 1}}, dialRefused)
		got := s.post(t.Context())
		got.wantError(t, weir.ErrCircuitOpen)
		got.wantError(t, syscall.ECONNREFUSED)
	})
}

func TestOneCallsRetriesDoNotOpenTheBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t, weir.Config{Retry: retry.Policy{MaxAttempts: 15}, MaxWait: -1}, replyStatus(500))
		s.get(t.Context()).wantStatus(t, 500)
		s.wantArrivals(15)
	})
}
