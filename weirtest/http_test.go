package weirtest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/weir/weir/weirtest"
)

func request(ctx context.Context, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://api.test/", body)
	if err != nil {
		panic(err)
	}
	return req
}

// send makes a call for its error alone.
func send(api *weirtest.API, req *http.Request) error {
	resp, err := api.RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

func TestHandlerAndRoundTripperAgree(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /charges/{id}", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.WriteHeader(http.StatusCreated)
		_, _ = fmt.Fprintf(w, "%s %s %s", r.URL, r.PathValue("id"), body)
	})
	cfg := weirtest.Config{
		Rules:   []weirtest.Rule{{Limit: 1, Window: time.Hour, Algorithm: weirtest.SlidingLog, Dialect: weirtest.XRateLimitDelta}},
		Handler: mux,
	}
	server := httptest.NewServer(newAPI(t, cfg))
	defer server.Close()

	for name, transport := range map[string]http.RoundTripper{"sockets": server.Client().Transport, "direct": newAPI(t, cfg)} {
		for _, want := range []string{`201 Created, 0 left, "/charges/7?a=b 7 $5"`, `429 Too Many Requests, 0 left, ""`} {
			req, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL+"/charges/7?a=b", strings.NewReader("$5"))
			resp, err := transport.RoundTrip(req)
			if err != nil {
				t.Fatal(err)
			}
			body, _ := io.ReadAll(resp.Body)
			_ = resp.Body.Close()
			if got := fmt.Sprintf("%s, %s left, %q", resp.Status, resp.Header.Get("X-RateLimit-Remaining"), body); got != want {
				t.Errorf("%s: got %s, want %s", name, got, want)
			}
			if resp.Request != req || req.Pattern != "" || req.URL.Host == "" {
				t.Errorf("%s: the request was changed, or is not the response's", name)
			}
		}
	}
}

func TestServeHTTPTakesTheLatency(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api, start := newAPI(t, weirtest.Config{MinLatency: time.Second}), time.Now()
		api.ServeHTTP(httptest.NewRecorder(), request(t.Context(), nil))
		if took := time.Since(start); took != time.Second {
			t.Errorf("took %v, want 1s", took)
		}

		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		w := httptest.NewRecorder()
		api.ServeHTTP(w, request(ctx, nil))
		if w.Code == http.StatusOK || api.Tally().Accepted != 1 {
			t.Errorf("a call that never arrived got %d, and the tally is %+v", w.Code, api.Tally())
		}
	})
}

type countedBody struct {
	io.Reader
	closes int
}

func (b *countedBody) Close() error {
	b.closes++
	return nil
}

func TestRoundTripClosesTheBodyOnce(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	errDisk := errors.New("disk failed")
	api := withRules(t, weirtest.Rule{Limit: 1, Window: time.Hour, Algorithm: weirtest.SlidingLog})
	check := func(ctx context.Context, r io.Reader, wantErr error, want weirtest.Tally) {
		t.Helper()
		body := &countedBody{Reader: r}
		err := send(api, request(ctx, body))
		if !errors.Is(err, wantErr) || body.closes != 1 || api.Tally() != want {
			t.Errorf("got %v, %d closes, %+v; want %v, 1 close, %+v", err, body.closes, api.Tally(), wantErr, want)
		}
	}
	check(cancelled, strings.NewReader("x"), context.Canceled, weirtest.Tally{})
	check(t.Context(), iotest.ErrReader(errDisk), errDisk, weirtest.Tally{})
	check(t.Context(), strings.NewReader("x"), nil, weirtest.Tally{Accepted: 1})
	check(t.Context(), strings.NewReader("x"), nil, weirtest.Tally{Accepted: 1, Refused: 1})
}

func TestRoundTripObeysTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newAPI(t, weirtest.Config{MinLatency: 2 * time.Second})
		timeOut := func(body io.Reader) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			start := time.Now()
			if err := send(api, request(ctx, body)); !errors.Is(err, context.DeadlineExceeded) || time.Since(start) != time.Second {
				t.Fatalf("got %v after %v, want the deadline's error after 1s", err, time.Since(start))
			}
		}
		stalled, _ := io.Pipe()
		timeOut(stalled)
		for range 100 {
			timeOut(nil)
		}
		if got := api.Tally().Accepted; got < 30 || got > 70 {
			t.Errorf("%d of 100 calls arrived in half their latency, want about half", got)
		}
	})
}

func TestHandlerPanics(t *testing.T) {
	panicking := func(v any) *weirtest.API {
		return newAPI(t, weirtest.Config{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(v) })})
	}
	api := panicking(http.ErrAbortHandler)
	if err := send(api, request(t.Context(), nil)); !errors.Is(err, io.ErrUnexpectedEOF) || api.Tally().Accepted != 1 {
		t.Errorf("got %v and %+v, want a lost reply to an accepted call", err, api.Tally())
	}

	defer func() {
		if v := recover(); v != "bug" {
			t.Errorf("recovered %v, want the handler's own panic", v)
		}
	}()
	_ = send(panicking("bug"), request(t.Context(), nil))
}

func BenchmarkRoundTrip(b *testing.B) {
	for name, dialect := range map[string]weirtest.Dialect{"bare": weirtest.Bare, "epoch": weirtest.XRateLimitEpoch, "ietf": weirtest.IETF} {
		b.Run(name, func(b *testing.B) {
			api := withRules(b, weirtest.Rule{Limit: 1e9, Dialect: dialect})
			req := request(b.Context(), nil)
			b.ReportAllocs()
			for b.Loop() {
				if err := send(api, req); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
