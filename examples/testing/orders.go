// Package orders is a small API client that uses weir. Its tests show two ways
// to test such code without a network or real waiting: scripted replies with
// httpmock, and a rate-limited fake with weirtest.
package orders

import (
	"context"
	"fmt"
	"net/http"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
)

const endpoint = "https://shop.test/orders"

// A Client places orders.
type Client struct{ transport *weir.Transport }

// NewClient returns a Client that sends through base: nil in production, a fake
// in tests. The fake goes below weir, so that pacing and retries are tested too.
func NewClient(base http.RoundTripper) (*Client, error) {
	transport, err := weir.New(weir.Config{Base: base, Limits: []quota.Limit{quota.PerMinute(60)}})
	if err != nil {
		return nil, err
	}
	return &Client{transport}, nil
}

// Close fails the orders that are still waiting.
func (c *Client) Close() error { return c.transport.Close() }

// Place places an order.
func (c *Client) Place(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, endpoint, nil)
	if err != nil {
		return err
	}
	resp, err := (&http.Client{Transport: c.transport}).Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("placing an order: %s", resp.Status)
	}
	return nil
}
