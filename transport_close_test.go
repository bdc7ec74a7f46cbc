package weir_test

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
)

func TestRequestBodyIsClosedWhenACallIsRefused(t *testing.T) {
	spent := func(t *testing.T, cfg weir.Config) *stage {
		cfg.Limits = parseLimits("1/m", "10 tokens/m")
		s := newStage(t, cfg, replyOK)
		s.get(t.Context())
		return s
	}
	for _, tt := range []struct {
		want  error
		setUp func(*testing.T) (*stage, context.Context)
	}{
		{weir.ErrWaitTooLong, func(t *testing.T) (*stage, context.Context) {
			return spent(t, weir.Config{MaxWait: time.Second}), t.Context()
		}},
		{weir.ErrQueueFull, func(t *testing.T) (*stage, context.Context) {
			s := spent(t, weir.Config{MaxQueue: 1})
			s.beginGet(t.Context())
			return s, t.Context()
		}},
		{weir.ErrCostTooHigh, func(t *testing.T) (*stage, context.Context) {
			return spent(t, weir.Config{}), weir.WithCost(t.Context(), "tokens", 11)
		}},
		{weir.ErrCircuitOpen, func(t *testing.T) (*stage, context.Context) { return trippedStage(t), t.Context() }},
		{weir.ErrClosed, func(t *testing.T) (*stage, context.Context) {
			s := spent(t, weir.Config{})
			s.Close()
			return s, t.Context()
		}},
		{context.DeadlineExceeded, func(t *testing.T) (*stage, context.Context) { return spent(t, weir.Config{}), contextFor(t, 0) }},
	} {
		inBubble(t, tt.want.Error(), func(t *testing.T) {
			s, ctx := tt.setUp(t)
			body := spyOn("x")
			got := s.do(requestFor(ctx, "POST", scriptURL, body)).wantTook(t, 0, 0)
			if err := got.errorMatching(t, tt.want); err.Sent || got.resp != nil || body.closes.Load() != 1 {
				t.Errorf("got %#v and %v, and the body was closed %d times", err, got.resp, body.closes.Load())
			}
		})
	}
}

// busyStage has one call between attempts, one on the wire and one in the queue.
func busyStage(t *testing.T) (s *stage, retrying, sending, waiting <-chan ending) {
	s = newStage(t, weir.Config{Limits: parseLimits("1/s burst 2")},
		replyStatus(500, "Retry-After", "5"), replyAfter(3*time.Second, replyStatus(502)), replyOK)
	return s, s.beginGet(t.Context()), s.beginGet(t.Context()), s.beginGet(t.Context())
}

func TestClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, retrying, sending, waiting := busyStage(t)
		if err := errors.Join(s.Close(), s.Close()); err != nil {
			t.Error(err)
		}
		(<-waiting).wantTook(t, 0, 0).wantError(t, weir.ErrClosed)
		(<-retrying).wantTook(t, 0, 0).wantStatus(t, 500)
		(<-sending).wantTook(t, 3*time.Second, 3*time.Second).wantStatus(t, 502)
		s.get(t.Context()).wantError(t, weir.ErrClosed)
		s.wantArrivals(2)
	})
}

func TestWriteOnTheWireAtCloseKeepsItsReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t, weir.Config{}, replyAfter(time.Second, replyStatus(500)))
		sending := s.begin(requestFor(t.Context(), "POST", scriptURL, nil, "Idempotency-Key", "k"))
		s.Close()
		(<-sending).wantStatus(t, 500)
		s.wantGiveUp(weir.ReasonClosed)
	})
}

func TestShutdown(t *testing.T) {
	inBubble(t, "lets calls finish, retries included", func(t *testing.T) {
		s, retrying, sending, waiting := busyStage(t)
		stopped := make(chan error)
		go func() { stopped <- s.Shutdown(t.Context()) }()
		synctest.Wait()
		s.get(t.Context()).wantError(t, weir.ErrClosed)
		if err := <-stopped; err != nil {
			t.Error(err)
		}
		s.wantArrivals(5)
		for _, done := range []<-chan ending{retrying, sending, waiting} {
			(<-done).wantStatus(t, 200)
		}
	})
	inBubble(t, "closes when its context ends", func(t *testing.T) {
		s, retrying, _, waiting := busyStage(t)
		const grace = 500 * time.Millisecond
		if err := s.Shutdown(contextFor(t, grace)); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
		(<-waiting).wantTook(t, grace, grace).wantError(t, weir.ErrClosed)
		(<-retrying).wantTook(t, grace, grace).wantStatus(t, 500)
	})
	inBubble(t, "of an idle Transport needs no time", func(t *testing.T) {
		if err := newStage(t, weir.Config{}, replyOK).Shutdown(contextFor(t, 0)); err != nil {
			t.Error(err)
		}
	})
}

func TestCloseIdleConnectionsSuitsAnyBase(t *testing.T) {
	client := &http.Client{Transport: openTransport(t, weir.Config{Base: replyOK})}
	client.CloseIdleConnections()
	endingOf(client.Do, requestFor(t.Context(), "GET", scriptURL, nil)).wantStatus(t, 200)
}
