package orders

import (
	"errors"
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jarcoal/httpmock"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

// newTestClient must be called inside synctest.Test, so that weir's timers run
// on virtual time.
func newTestClient(t *testing.T, base http.RoundTripper) *Client {
	t.Helper()
	client, err := NewClient(base)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

func TestPlaceWaitsOutARefusal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mock := httpmock.NewMockTransport()
		mock.RegisterResponder(http.MethodPost, endpoint,
			httpmock.NewStringResponder(http.StatusTooManyRequests, "").HeaderSet(http.Header{"Retry-After": {"30"}}).
				Then(httpmock.NewStringResponder(http.StatusOK, "")))

		start := time.Now()
		if err := newTestClient(t, mock).Place(t.Context()); err != nil {
			t.Fatal(err)
		}
		if took, sent := time.Since(start), mock.GetTotalCallCount(); took < 30*time.Second || sent != 2 {
			t.Errorf("sent %d requests in %v, want 2 that are at least 30s apart", sent, took)
		}
	})
}

func TestPlaceNeverOrdersTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mock := httpmock.NewMockTransport()
		mock.RegisterResponder(http.MethodPost, endpoint, httpmock.NewErrorResponder(io.ErrUnexpectedEOF))

		err := newTestClient(t, mock).Place(t.Context())
		if sent := mock.GetTotalCallCount(); !errors.Is(err, weir.ErrOutcomeUnknown) || sent != 1 {
			t.Errorf("got %v after %d requests, want an unknown outcome after 1", err, sent)
		}
	})
}

// Ten minutes of orders take a few milliseconds.
func TestOrdersStayWithinTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api, err := weirtest.New(weirtest.Config{
			Rules: []weirtest.Rule{{Limit: 60, Window: time.Minute, Algorithm: weirtest.SlidingLog}},
		})
		if err != nil {
			t.Fatal(err)
		}
		client := newTestClient(t, api)
		for range 600 {
			if err := client.Place(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
		if got, want := api.Tally(), (weirtest.Tally{Accepted: 600}); got != want {
			t.Errorf("the API saw %+v, want %+v", got, want)
		}
	})
}
