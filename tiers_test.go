package weir_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
)

type tierAnswer func(ctx context.Context, tenant string) ([]quota.Limit, error)

func tierOf(text string) tierAnswer {
	return func(context.Context, string) ([]quota.Limit, error) { return parseLimits(text), nil }
}

func tierNever(ctx context.Context, _ string) ([]quota.Limit, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

// tierStage looks up tenants' limits with each answer in turn, repeating the last.
func tierStage(t *testing.T, cfg weir.Config, answers ...tierAnswer) (s *stage, lookups *atomic.Int64) {
	lookups = new(atomic.Int64)
	cfg.Partition = weir.ByTenant
	cfg.PartitionLimits = func(ctx context.Context, key, tenant string) ([]quota.Limit, error) {
		if key != "api.test" {
			t.Errorf("asked about key %q", key)
		}
		return answers[min(int(lookups.Add(1)), len(answers))-1](ctx, tenant)
	}
	return newStage(t, cfg, replyOK), lookups
}

// wantSpacing checks how far apart two of a tenant's calls go.
func (s *stage) wantSpacing(tenant string, d time.Duration) {
	s.t.Helper()
	ctx := weir.WithTenant(s.t.Context(), tenant)
	s.get(ctx)
	s.get(ctx).wantStatus(s.t, 200).wantTook(s.t, d, d+d/20)
}

func TestEachTierHasItsOwnCachedLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, lookups := tierStage(t, weir.Config{Limits: parseLimits("100/s")}, func(_ context.Context, tenant string) ([]quota.Limit, error) {
			return parseLimits(map[string]string{"free": "1/s", "premium": "10/s", "boundless": "1000/s"}[tenant]), nil
		})
		for range 2 {
			for tenant, ms := range map[string]time.Duration{"free": 1000, "premium": 100, "boundless": 10} {
				s.wantSpacing(tenant, ms*time.Millisecond)
				time.Sleep(time.Second)
			}
		}
		time.Sleep(time.Hour)
		if n := lookups.Load(); n != 3 {
			t.Errorf("three tenants, since idle, took %d lookups", n)
		}
	})
}

func TestFirstCallsShareOneLookup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, lookups := tierStage(t, weir.Config{}, func(context.Context, string) ([]quota.Limit, error) {
			time.Sleep(time.Second)
			return parseLimits("10/s"), nil
		})
		s.get(contextFor(t, time.Millisecond)).wantError(t, context.DeadlineExceeded)
		for range 20 {
			s.beginGet(t.Context())
		}
		s.callers.Wait()
		if seen := s.wantArrivals(20); seen[0].at != time.Second || seen[19].at < 2900*time.Millisecond || lookups.Load() != 1 {
			t.Errorf("calls went from %v to %v, after %d lookups", seen[0].at, seen[19].at, lookups.Load())
		}
	})
}

func TestFirstLookupCountsAsWaiting(t *testing.T) {
	slow := func(d time.Duration) tierAnswer {
		return func(context.Context, string) ([]quota.Limit, error) {
			time.Sleep(d)
			return parseLimits("1/s"), nil
		}
	}
	inBubble(t, "and ends at MaxWait", func(t *testing.T) {
		s, _ := tierStage(t, weir.Config{MaxWait: time.Second}, tierNever)
		s.get(t.Context()).wantTook(t, time.Second, time.Second).wantError(t, weir.ErrWaitTooLong)
	})
	inBubble(t, "and leaves less for the queue", func(t *testing.T) {
		s, _ := tierStage(t, weir.Config{MaxWait: 1500 * time.Millisecond}, slow(time.Second))
		s.beginGet(t.Context())
		s.beginGet(t.Context())
		s.callers.Wait()
		s.wantArrivals(1)
	})
	inBubble(t, "unless it is quick", func(t *testing.T) {
		s, _ := tierStage(t, weir.Config{}, slow(time.Millisecond), tierNever)
		ctx := weir.WithoutWaiting(t.Context())
		s.get(ctx).wantStatus(t, 200)
		s.get(weir.WithTenant(ctx, "slow")).wantTook(t, 0, 20*time.Millisecond).wantError(t, weir.ErrWaitTooLong)
	})
}

func TestFailedLookupKeepsTheLastGoodAnswer(t *testing.T) {
	for name, failure := range map[string]tierAnswer{
		"an error":    func(context.Context, string) ([]quota.Limit, error) { return nil, errors.New("no database") },
		"a panic":     func(context.Context, string) ([]quota.Limit, error) { panic("no database") },
		"a bad limit": func(context.Context, string) ([]quota.Limit, error) { return []quota.Limit{{}}, nil },
		"no answer":   tierNever,
	} {
		inBubble(t, name, func(t *testing.T) {
			s, _ := tierStage(t, weir.Config{}, tierOf("1/s"), failure, tierOf("10/s"))
			s.wantSpacing("a", time.Second)
			time.Sleep(time.Minute)
			s.wantSpacing("a", time.Second)
			time.Sleep(10 * time.Second)
			if s.wantEvent(weir.EventLookupFailed).Err == nil {
				t.Error("the event has no Err")
			}
			s.get(weir.WithTenant(t.Context(), "a"))
			time.Sleep(time.Second)
			s.wantSpacing("a", 100*time.Millisecond)
		})
	}
}

func TestFailedFirstLookupLeavesTheKeysLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, _ := tierStage(t, weir.Config{Limits: parseLimits("2/s")}, tierNever)
		s.get(t.Context()).wantStatus(t, 200).wantTook(t, 5*time.Second, 5*time.Second)
		s.wantSpacing("", 500*time.Millisecond)
	})
}

func TestChangedTierReachesWaitingCalls(t *testing.T) {
	for _, tt := range []struct {
		name, from, to string
		least, most    time.Duration
	}{
		{"raised", "1/m", "600/m", 5 * time.Second, 7 * time.Second},
		{"lowered", "1/s", "1 per 10s", 40 * time.Second, 60 * time.Second},
	} {
		inBubble(t, tt.name, func(t *testing.T) {
			s, _ := tierStage(t, weir.Config{PartitionLimitsTTL: 5 * time.Second, MaxWait: -1}, tierOf(tt.from), tierOf(tt.to))
			for range 10 {
				s.beginGet(t.Context())
			}
			s.get(t.Context()).wantStatus(t, 200).wantTook(t, tt.least, tt.most)
		})
	}
}

func TestCallsWaitingForALookupAreBoundedAndEndOnClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, _ := tierStage(t, weir.Config{MaxQueue: 1, MaxPartitions: 1}, tierNever)
		waiting := s.beginGet(t.Context())
		s.get(t.Context()).wantError(t, weir.ErrQueueFull)
		s.get(weir.WithTenant(t.Context(), "another")).wantError(t, weir.ErrQueueFull)
		s.Close()
		(<-waiting).wantTook(t, 0, 0).wantError(t, weir.ErrClosed)
	})
}

func TestIdleTierIsForgottenWithoutFurtherCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, _ := tierStage(t, weir.Config{}, tierOf("1/s"), func(context.Context, string) ([]quota.Limit, error) {
			return nil, errors.New("no database")
		})
		s.wantSpacing("a", time.Second)
		time.Sleep(2 * time.Hour)
		s.wantSpacing("a", 0)
	})
}
