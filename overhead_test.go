package weir_test

import (
	"context"
	"net/http"
	"testing"

	"github.com/weir/weir"
)

// idleCall returns a function that makes one call over a base that does nothing.
func idleCall(t testing.TB, cfg weir.Config, method string) func() {
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody}
	cfg.Base = step(func(req *http.Request) (*http.Response, error) {
		resp.Request = req
		return resp, nil
	})
	cfg.Limits = parseLimits("1000m/s burst 1000m")
	transport, req := openTransport(t, cfg), requestFor(t.Context(), method, scriptURL, nil)
	return func() {
		if _, err := transport.RoundTrip(req); err != nil {
			t.Fatal(err)
		}
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, bb := range []struct {
		name, method string
		cfg          weir.Config
	}{
		{"GET", "GET", weir.Config{}},
		{"POST", "POST", weir.Config{}},
		{"routed", "GET", weir.Config{Routes: []weir.Route{{Pattern: "GET /v1/"}}}},
		{"observed", "GET", weir.Config{OnEvent: func(context.Context, weir.Event) {}}},
	} {
		b.Run(bb.name, func(b *testing.B) {
			call := idleCall(b, bb.cfg, bb.method)
			b.ReportAllocs()
			for b.Loop() {
				call()
			}
		})
	}
}
