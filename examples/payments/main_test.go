package main

func Example() {
	main()
	// Output:
	// With idempotency keys:
	//   A-1: 201 Created (charges at the bank: 1)
	//   A-2: 201 Created (charges at the bank: 1)
	//   A-3: 201 Created (charges at the bank: 1)
	//   A-4: 201 Created (charges at the bank: 1)
	// Without:
	//   A-1: 201 Created (charges at the bank: 1)
	//   A-2: 201 Created (charges at the bank: 1)
	//   A-3: unknown, so look it up before charging again (charges at the bank: 1)
	//   A-4: 201 Created (charges at the bank: 1)
}
