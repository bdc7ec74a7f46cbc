package main

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/weirtest"
)

func TestErrorsBecomeReplies(t *testing.T) {
	for _, tc := range []struct {
		name       string
		cfg        weir.Config
		upstream   http.HandlerFunc
		calls      int
		status     int
		retryAfter string
	}{
		{
			name:     "the limit is spent",
			cfg:      weir.Config{Limits: []quota.Limit{{Count: 2, Period: time.Minute, Burst: 2}}, MaxWait: time.Second},
			upstream: func(http.ResponseWriter, *http.Request) {},
			calls:    3, status: http.StatusTooManyRequests, retryAfter: "31", // 30 s and weir's margin, rounded up
		},
		{
			name:     "the circuit is open",
			upstream: func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) },
			calls:    11, status: http.StatusServiceUnavailable, retryAfter: "5",
		},
		{
			name:     "a write's reply is lost",
			upstream: func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
			calls:    1, status: http.StatusBadGateway,
		},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				api, err := weirtest.New(weirtest.Config{Handler: tc.upstream})
				if err != nil {
					t.Fatal(err)
				}
				tc.cfg.Base = api
				transport, err := weir.New(tc.cfg)
				if err != nil {
					t.Fatal(err)
				}
				defer transport.Close()
				proxy := newProxy(&url.URL{Scheme: "http", Host: "api.test"}, transport)

				var last *httptest.ResponseRecorder
				for range tc.calls {
					last = httptest.NewRecorder()
					proxy.ServeHTTP(last, httptest.NewRequest(http.MethodPost, "/", nil))
				}
				if got := last.Header().Get("Retry-After"); last.Code != tc.status || got != tc.retryAfter {
					t.Errorf("got %d with Retry-After %q, want %d with %q", last.Code, got, tc.status, tc.retryAfter)
				}
			})
		})
	}
}
