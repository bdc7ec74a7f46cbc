package weir_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/jarcoal/httpmock"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/retry"
	"github.com/weir/weir/weirtest"
)

func Example() {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()

	transport, err := weir.New(weir.Config{Limits: []quota.Limit{quota.PerSecond(100)}})
	if err != nil {
		log.Panic(err)
	}
	defer transport.Close()
	client := &http.Client{Transport: transport}

	for range 3 { // these leave 10 ms apart
		resp, err := client.Get(server.URL)
		if err != nil {
			log.Panic(err)
		}
		resp.Body.Close()
		fmt.Println(resp.Status)
	}
	// Output:
	// 200 OK
	// 200 OK
	// 200 OK
}

// To test code that uses weir, make a mock the Base.
func Example_httpmock() {
	mock := httpmock.NewMockTransport()
	mock.RegisterResponder("GET", "https://api.example.com/balance",
		httpmock.NewStringResponder(429, "slow down").HeaderSet(http.Header{"Retry-After": {"0.02"}}).
			Then(httpmock.NewStringResponder(200, "42")))

	transport, err := weir.New(weir.Config{Base: mock, Learning: weir.Learning{Disabled: true}})
	if err != nil {
		log.Panic(err)
	}
	defer transport.Close()
	client := &http.Client{Transport: transport}

	resp, err := client.Get("https://api.example.com/balance")
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.StatusCode, "after", weir.Info(resp).Attempts, "attempts")
	// Output: 200 after 2 attempts
}

// A charge whose reply is lost is sent again only with an idempotency key.
func Example_payment() {
	mock := httpmock.NewMockTransport()
	mock.RegisterNoResponder(httpmock.NewErrorResponder(io.ErrUnexpectedEOF))

	for _, header := range []string{"", "Idempotency-Key"} {
		transport, err := weir.New(weir.Config{
			Base:  mock,
			Retry: retry.Policy{GenerateIdempotencyHeader: header, BaseDelay: time.Millisecond},
		})
		if err != nil {
			log.Panic(err)
		}
		client := &http.Client{Transport: transport}

		_, err = client.Post("https://api.example.com/charges", "application/json", strings.NewReader(`{"amount":500}`))
		if e, ok := errors.AsType[*weir.Error](err); ok && errors.Is(err, weir.ErrOutcomeUnknown) {
			fmt.Printf("may have been charged; attempts: %d, key to ask by: %t\n", e.Attempts, e.IdempotencyKey != "")
		}
		transport.Close()
	}
	// Output:
	// may have been charged; attempts: 1, key to ask by: false
	// may have been charged; attempts: 4, key to ask by: true
}

func ExampleRoute() {
	api, err := weirtest.New(weirtest.Config{})
	if err != nil {
		log.Panic(err)
	}
	transport, err := weir.New(weir.Config{
		Base:    api,
		Routes:  []weir.Route{{Pattern: "GET /search/", Limits: []quota.Limit{quota.PerMinute(1)}}},
		MaxWait: time.Second,
	})
	if err != nil {
		log.Panic(err)
	}
	defer transport.Close()
	client := &http.Client{Transport: transport}

	for _, path := range []string{"/search/code", "/search/users", "/orders"} {
		resp, err := client.Get("https://api.example.com" + path)
		if errors.Is(err, weir.ErrWaitTooLong) {
			fmt.Println(path, "refused")
			continue
		} else if err != nil {
			log.Panic(err)
		}
		resp.Body.Close()
		fmt.Println(path, resp.StatusCode)
	}
	// Output:
	// /search/code 200
	// /search/users refused
	// /orders 200
}

func ExampleSettle() {
	api, err := weirtest.New(weirtest.Config{})
	if err != nil {
		log.Panic(err)
	}
	limit, err := quota.Parse("90k tokens/h sliding-log")
	if err != nil {
		log.Panic(err)
	}
	transport, err := weir.New(weir.Config{Base: api, Limits: []quota.Limit{limit}})
	if err != nil {
		log.Panic(err)
	}
	defer transport.Close()
	client := &http.Client{Transport: transport}

	ctx := weir.WithCost(context.Background(), "tokens", 4000) // the most that it could use
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://api.example.com/complete", nil)
	if err != nil {
		log.Panic(err)
	}
	resp, err := client.Do(req)
	if err != nil {
		log.Panic(err)
	}
	resp.Body.Close()

	fmt.Println("reserved:", transport.Stats()[0].Limits[0].Used)
	weir.Settle(resp, "tokens", 350) // what the reply says that it used
	fmt.Println("settled:", transport.Stats()[0].Limits[0].Used)
	// Output:
	// reserved: 4000
	// settled: 350
}

func ExampleCombine() {
	key := weir.Combine(weir.ByHost, weir.ByTenant)

	ctx := weir.WithTenant(context.Background(), "acme")
	fmt.Println(key(httptest.NewRequestWithContext(ctx, http.MethodGet, "https://API.example.com:443/orders", nil)))
	// Output: api.example.com|acme
}
