package weirtest_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/weir/weir/weirtest"
)

// As a client's Transport the API needs no sockets, so the same code runs on
// virtual time inside synctest.Test.
func Example() {
	api, err := weirtest.New(weirtest.Config{Rules: []weirtest.Rule{
		{Limit: 2, Window: time.Hour, Algorithm: weirtest.SlidingLog, Dialect: weirtest.XRateLimitEpoch},
	}})
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: api}
	for range 3 {
		resp, err := client.Get("https://api.test/charges")
		if err != nil {
			log.Fatal(err)
		}
		_ = resp.Body.Close()
		fmt.Println(resp.StatusCode, resp.Header.Get("X-RateLimit-Remaining"))
	}
	fmt.Printf("%+v\n", api.Tally())
	// Output:
	// 200 1
	// 200 0
	// 429 0
	// {Accepted:2 Refused:1}
}

func ExampleAPI_ServeHTTP() {
	api, err := weirtest.New(weirtest.Config{
		Rules: []weirtest.Rule{{Limit: 100, Window: time.Minute, Dialect: weirtest.IETF}},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusCreated)
		}),
	})
	if err != nil {
		log.Fatal(err)
	}
	server := httptest.NewServer(api)
	resp, err := server.Client().Get(server.URL)
	if err != nil {
		log.Fatal(err)
	}
	_ = resp.Body.Close()
	server.Close()
	fmt.Println(resp.StatusCode, resp.Header.Get("RateLimit-Policy"))
	// Output: 201 "rule0";q=100;w=60
}

func ExampleAPI_Take() {
	api, err := weirtest.New(weirtest.Config{Rules: []weirtest.Rule{
		{Limit: 100, Window: time.Hour, Algorithm: weirtest.SlidingLog},
	}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(api.Take(75), api.Take(75))
	fmt.Printf("%+v\n", api.Tally())
	// Output:
	// 75 25
	// {Accepted:0 Refused:0}
}
