// Retryafter shows that one Retry-After holds back every call to a server, not
// only the call that got it, and that callers see none of it.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

const callers = 5

func main() {
	api, err := spentAPI()
	if err != nil {
		log.Fatal(err)
	}
	server := httptest.NewServer(api)
	err = run(server.Client().Transport, server.URL)
	server.Close()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("the server accepted %d requests and refused %d\n", api.Tally().Accepted, api.Tally().Refused)
}

// spentAPI returns an API whose quota another client has just used up.
func spentAPI() (*weirtest.API, error) {
	api, err := weirtest.New(weirtest.Config{Rules: []weirtest.Rule{
		{Limit: 100, Window: 2 * time.Second, Algorithm: weirtest.SlidingLog, Dialect: weirtest.RetryAfter},
	}})
	if err != nil {
		return nil, err
	}
	api.Take(100)
	return api, nil
}

func run(base http.RoundTripper, url string) error {
	// Obeying Retry-After takes no setting. OnEvent only shows it happening.
	transport, err := weir.New(weir.Config{
		Base: base,
		OnEvent: func(_ context.Context, e weir.Event) {
			if e.Kind == weir.EventAttempt && e.RetryAfter > 0 {
				fmt.Printf("the server answered %d with Retry-After: %v\n", e.Status, e.RetryAfter)
			}
		},
	})
	if err != nil {
		return err
	}
	defer transport.Close()
	client := &http.Client{Transport: transport}

	results := make([]string, callers)
	var calls sync.WaitGroup
	for i := range results {
		calls.Go(func() { results[i] = get(client, url) })
		time.Sleep(200 * time.Millisecond)
	}
	calls.Wait()
	for i, result := range results {
		fmt.Printf("call %d: %s\n", i+1, result)
	}
	return nil
}

func get(client *http.Client, url string) string {
	resp, err := client.Get(url)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	info := weir.Info(resp)
	return fmt.Sprintf("%s on attempt %d, after waiting %.1f s", resp.Status, info.Attempts, info.Waited.Seconds())
}
